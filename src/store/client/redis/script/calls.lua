-- Calls that wait. Whoever ends one stores its reply and tells its client, so a client that missed
-- the message finds the reply by repeating its request.

-- A longer value is stored once for all who get it, and is fetched rather than published.
local LONGEST_PUBLISHED = 2048
local ORDER_DIGITS = 15

local function topic(kind, name)
  return kind .. ' ' .. #name .. ' ' .. name
end

local function entry(slot, call, name)
  return topic(call.kind, name) .. string.format('%0' .. ORDER_DIGITS .. '.0f', call.order) .. slot
end

-- `call.kind` says what the names are. The call is listed under each.
local function park(call, names)
  call.serial, call.rank, call.order = request.serial, request.rank, next_number()
  save(CALLS, request.slot, call)
  save(PARKED, request.slot, names)
  for _, name in ipairs(names) do
    write('ZADD', WAITERS, 0, entry(request.slot, call, name))
  end
end

-- The slots that wait for a name, oldest first.
local function waiting_for(kind, name, limit)
  local prefix = topic(kind, name)
  local slots = starting_with(WAITERS, prefix, limit)
  for index, found in ipairs(slots) do
    slots[index] = found:sub(#prefix + ORDER_DIGITS + 1)
  end
  return slots
end

local function arrival_field(round, place)
  return place .. ' ' .. round
end

local function close_round(name, round)
  write('HDEL', ROUNDS, name)
  for place = 0, round.size - 1 do
    write('HDEL', ARRIVALS, arrival_field(name, place))
  end
end

local function withdraw(name, place)
  local round = load(ROUNDS, name)
  if round and round.count == 1 then
    close_round(name, round)
  elseif round then
    round.count = round.count - 1
    save(ROUNDS, name, round)
    -- The first to give up must not be blamed by the rest.
    save(ARRIVALS, arrival_field(name, place), { gave_up = true })
  end
end

-- Frees all that a call's record holds on to, an arrival included.
local function release(slot, call)
  if call.kind then
    for _, name in ipairs(load(PARKED, slot)) do
      write('ZREM', WAITERS, entry(slot, call, name))
    end
    write('HDEL', PARKED, slot)
  end
  if call.round then
    withdraw(call.round, call.place)
  end
  if call.result and write('HINCRBY', RESULTS, 'count ' .. call.result, -1) == 0 then
    write('HDEL', RESULTS, 'count ' .. call.result, call.result)
  end
end

-- Ends a call with no word to its client. The slot's record stays, since a receipt may name it.
local function vacate(slot, call, serial)
  allow_when_full()
  release(slot, call)
  save(CALLS, slot, { serial = serial, rank = call.rank, reply = { 'ok' } })
end

local function forget(slot)
  local call = load(CALLS, slot)
  if call then
    write('HDEL', CALLS, slot)
    release(slot, call)
  end
end

local function is_listening(client)
  return read('PUBSUB', 'NUMSUB', client)[2] > 0
end

local function client_of(slot)
  return slot:match('^(%S+) (%d+)$')
end

-- The message is "SLOT SERIAL " and then "." for success, "=" and a value, or "?" for "ask again".
local function finish(slot, reply, result)
  local call = load(CALLS, slot)
  release(slot, call)
  save(CALLS, slot, { serial = call.serial, rank = call.rank, reply = reply, result = result })
  local news = '?'
  if reply[1] == 'ok' and not result and #reply <= 2 then
    news = reply[2] and '=' .. reply[2] or '.'
  end
  local client, number = client_of(slot)
  read('PUBLISH', client, number .. ' ' .. call.serial .. ' ' .. news)
end

local function deliver(slots, value)
  local result = #slots > 0 and #value > LONGEST_PUBLISHED and next_number() or nil
  if result then
    write('HSET', RESULTS, result, value, 'count ' .. result, #slots)
  end
  for _, slot in ipairs(slots) do
    finish(slot, { 'ok', not result and value or nil }, result)
  end
end

local function obstruct(slot, obstacle)
  finish(slot, blame(load(CALLS, slot).rank, obstacle))
end

-- The names that a parked call still waits for.
local function awaited(slot, call)
  local names = {}
  for _, name in ipairs(load(PARKED, slot)) do
    if read('ZSCORE', WAITERS, entry(slot, call, name)) then
      names[#names + 1] = name
    end
  end
  return names
end
