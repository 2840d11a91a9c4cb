-- Keys and queues.

local function park_for_data(call, names)
  local obstacle = request.rank and (job.abort or job.lost)
  if obstacle then
    return blame(request.rank, obstacle)
  end
  park(call, names)
end

local function put(key, value)
  write('HSET', VALUES, key, value)
  write('ZADD', INDEX, 0, key)
  deliver(waiting_for('value', key), value)
  for _, slot in ipairs(waiting_for('keys', key)) do
    local call = load(CALLS, slot)
    call.missing = call.missing - 1
    if call.missing == 0 then
      finish(slot, { 'ok' })
    else
      write('ZREM', WAITERS, entry(slot, call, key))
      save(CALLS, slot, call)
    end
  end
end

local function remove(key)
  write('ZREM', INDEX, key)
  return write('HDEL', VALUES, key)
end

-- Keys that start with a zero byte are found only by a prefix that does too.
local function keys_under(prefix)
  if prefix ~= '' then
    return starting_with(INDEX, prefix)
  end
  local keys = read('ZRANGEBYLEX', INDEX, '[\1', '+')
  if read('ZSCORE', INDEX, '') then
    table.insert(keys, 1, '')
  end
  return keys
end

local function remove_under(prefix)
  local keys = keys_under(prefix)
  for _, key in ipairs(keys) do
    remove(key)
  end
  return #keys
end

-- Of a key that is given twice, nobody sees the first value.
function once.set()
  local done = {}
  for index = #ARGV - 1, FIRST_ARGUMENT, -2 do
    if not done[ARGV[index]] then
      done[ARGV[index]] = true
      put(ARGV[index], ARGV[index + 1])
    end
  end
  return { 'ok' }
end

function repeatable.get()
  local key = arguments()
  local value = read('HGET', VALUES, key)
  if value then
    return { 'ok', value }
  end
  return park_for_data({ kind = 'value' }, { key })
end

-- Once the reply is too large, the other values are only measured.
function repeatable.get_many()
  local reply, size, limit = { 'ok' }, 0, tonumber(ARGV[FIRST_ARGUMENT])
  for index = FIRST_ARGUMENT + 1, #ARGV do
    local value = size <= limit and read('HGET', VALUES, ARGV[index])
    local length = size > limit and read('HSTRLEN', VALUES, ARGV[index]) or #(value or '')
    reply[#reply + 1], size = value, size + VALUE_FRAMING + length
  end
  return over_limit('the reply', size, limit) or reply
end

function repeatable.wait()
  local missing, seen = {}, {}
  for index = FIRST_ARGUMENT, #ARGV do
    local key = ARGV[index]
    if not seen[key] and read('HEXISTS', VALUES, key) == 0 then
      missing[#missing + 1], seen[key] = key, true
    end
  end
  if #missing == 0 then
    return { 'ok' }
  end
  return park_for_data({ kind = 'keys', missing = #missing }, missing)
end

function once.add()
  local key, amount = arguments()
  local outcome = redis.pcall('HINCRBY', VALUES, key, amount)
  -- Lua's numbers have 53 bits, so the total is read back as text.
  local held = read('HGET', VALUES, key)
  if type(outcome) ~= 'number' then
    return { 'ok', false, held }
  end
  put(key, held)
  return { 'ok', held }
end

function once.append()
  local key, more, limit = arguments()
  local refusal = over_limit('the whole value', read('HSTRLEN', VALUES, key) + #more, limit)
  if not refusal then
    put(key, (read('HGET', VALUES, key) or '') .. more)
  end
  return refusal or { 'ok' }
end

function once.compare_set()
  local key, desired, expected = arguments()
  local held = read('HGET', VALUES, key)
  if held ~= (expected or false) then
    return { 'ok', 0, held }
  end
  put(key, desired)
  return { 'ok', 1, false }
end

function once.delete()
  return { 'ok', remove((arguments())) }
end

function repeatable.list()
  local reply = keys_under((arguments()))
  table.insert(reply, 1, 'ok')
  return reply
end

function once.delete_prefix()
  return { 'ok', remove_under((arguments())) }
end

-- A queue's items are numbered from `first` up to, but not including, `last`.
local function load_queue(name)
  return load(QUEUES, 'ends ' .. name) or { first = 0, last = 0 }
end

function once.queue_push()
  local name, item, front = arguments()
  if front == '1' then
    -- The item comes back from a pop that took it too late, and must not be lost.
    allow_when_full()
  end
  local slot = waiting_for('item', name, 1)[1]
  while slot and not is_listening((client_of(slot))) do
    -- It may be dead. If it is not, it asks again when it has reconnected.
    local call = load(CALLS, slot)
    vacate(slot, call, call.serial - 1)
    slot = waiting_for('item', name, 1)[1]
  end
  if slot then
    deliver({ slot }, item)
    return { 'ok' }
  end
  local queue, number = load_queue(name), nil
  if front == '1' then
    number, queue.first = queue.first - 1, queue.first - 1
  else
    number, queue.last = queue.last, queue.last + 1
  end
  write('HSET', QUEUES, number .. ' ' .. name, item, 'ends ' .. name, cmsgpack.pack(queue))
  return { 'ok' }
end

function once.queue_pop()
  local name = arguments()
  local queue = load_queue(name)
  if queue.first == queue.last then
    return park_for_data({ kind = 'item' }, { name })
  end
  local item = read('HGET', QUEUES, queue.first .. ' ' .. name)
  write('HDEL', QUEUES, queue.first .. ' ' .. name, 'ends ' .. name)
  queue.first = queue.first + 1
  if queue.first < queue.last then
    save(QUEUES, 'ends ' .. name, queue)
  end
  return { 'ok', item }
end

-- Stands in for a pop that has timed out and has not reached Redis, so that it never takes an item.
function once.withdraw_pop()
  allow_when_full()
  park({ kind = 'item' }, { (arguments()) })
end

function repeatable.queue_len()
  local queue = load_queue((arguments()))
  return { 'ok', queue.last - queue.first }
end

local function remove_queues_under(prefix)
  for _, field in ipairs(read('HKEYS', QUEUES)) do
    local name = field:sub(field:find(' ', 1, true) + 1)
    if name:sub(1, #prefix) == prefix then
      write('HDEL', QUEUES, field)
    end
  end
end
