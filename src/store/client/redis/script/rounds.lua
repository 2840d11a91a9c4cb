-- Collectives and subgroups. A round is named "GROUP NAME", and exists while a rank waits in it.

-- By place, counted from 1. False where nobody has come. While a rank waits, its arrival has the
-- call's slot in the field `lane`.
local function load_arrivals(name, round)
  local arrivals = {}
  for place = 0, round.size - 1 do
    arrivals[place + 1] = load(ARRIVALS, arrival_field(name, place)) or false
  end
  return arrivals
end

local function mismatch(arrivals)
  local first
  for index, arrival in ipairs(arrivals) do
    if arrival and arrival.lane then
      first = first or index
      if arrival.call ~= arrivals[first].call then
        return say(MISMATCH, first - 1, arrivals[first].call, index - 1, arrival.call)
      end
    end
  end
  return false
end

local function round_attendance(arrivals)
  return attendance(#arrivals, function(place)
    local arrival = arrivals[place + 1]
    return not arrival and NEVER_CAME or arrival.lane and PRESENT or GAVE_UP
  end)
end

-- The job's rank at each place of a subgroup.
local function ranks_of(round)
  return load(GROUPS, 'ranks ' .. round.group) or {}
end

-- The place, kind and name of a rank that never came to this round and is in another, and whether
-- it still waits there. That round is told too, since this rank is about to withdraw.
local function other_round(name, round, own_place, arrivals)
  local names, searched = read('HKEYS', ROUNDS), 0
  table.sort(names)
  for _, other_name in ipairs(names) do
    local other = searched < MOST_ROUNDS_SEARCHED and load(ROUNDS, other_name)
    if other and other.group == round.group then
      searched = searched + 1
      for place = 0, other_name == name and -1 or round.size - 1 do
        local stray = not arrivals[place + 1] and load(ARRIVALS, arrival_field(other_name, place))
        if stray and stray.lane then
          other.gave_up_elsewhere = { own_place, round.kind, name:match(' (.*)'), 0 }
          save(ROUNDS, other_name, other)
          return { place, other.kind, other_name:match(' (.*)'), 1 }
        end
      end
    end
  end
  local earlier = round.gave_up_elsewhere
  return earlier and not load(ARRIVALS, arrival_field(name, earlier[1])) and earlier or {}
end

local function round_timed_out(name, place)
  local round = load(ROUNDS, name)
  local arrivals = load_arrivals(name, round)
  local elsewhere = other_round(name, round, place, arrivals)
  return { 'timeout', round_attendance(arrivals), ranks_of(round), mismatch(arrivals), elsewhere }
end

-- Those of one subgroup, or with no `group` all of them.
local function fail_rounds(obstacle, group)
  for _, name in ipairs(read('HKEYS', ROUNDS)) do
    local round = load(ROUNDS, name)
    if not group or round.group == group then
      local arrivals = load_arrivals(name, round)
      close_round(name, round)
      local by = { rank = obstacle.rank, why = obstacle.why }
      -- A rank that had come is not why the round was stuck.
      if round.group == WHOLE_JOB and by.rank and arrivals[by.rank + 1] then
        by.attendance = round_attendance(arrivals)
      end
      for _, arrival in ipairs(arrivals) do
        if arrival and arrival.lane then
          obstruct(arrival.lane, by)
        end
      end
    end
  end
end

local function make_group(arrivals)
  table.sort(arrivals, function(a, b)
    return a.key < b.key or (a.key == b.key and a.index < b.index)
  end)
  local id, ranks = (job.last_group or 0) + 1, {}
  note('last_group', id)
  for index, arrival in ipairs(arrivals) do
    local member = load(MEMBERS, arrival.rank)
    table.insert(member.groups, id)
    save(MEMBERS, arrival.rank, member)
    ranks[index] = arrival.rank
    write('HSET', GROUPS, id .. ' ' .. arrival.rank, index - 1)
    finish(arrival.lane, { 'ok', id, index - 1, #arrivals })
  end
  save(GROUPS, id, { size = #arrivals, holders = #arrivals })
  save(GROUPS, 'ranks ' .. id, ranks)
end

-- The data of a split is "COLOUR KEY", or nothing from a rank that joins no subgroup.
local function split(arrivals)
  local by_colour, colours = {}, {}
  for index, arrival in ipairs(arrivals) do
    local colour, key = arrival.data:match('^(%S+) (%S+)$')
    if colour then
      colour, arrival.key, arrival.index = tonumber(colour), tonumber(key), index
      colours[#colours + 1] = not by_colour[colour] and colour or nil
      by_colour[colour] = by_colour[colour] or {}
      table.insert(by_colour[colour], arrival)
    else
      finish(arrival.lane, { 'ok' })
    end
  end
  table.sort(colours)
  for _, colour in ipairs(colours) do
    make_group(by_colour[colour])
  end
end

-- A broadcast is a gather to which only the root brings data.
local function decide(arrivals, kind, limit)
  local slots, parts, size = {}, {}, 0
  for index, arrival in ipairs(arrivals) do
    slots[index], parts[index], size = arrival.lane, arrival.data, size + #arrival.data
  end
  local dispute = mismatch(arrivals)
  local refusal = dispute and { 'invalid', dispute } or over_limit('the gathered data', size, limit)
  if refusal then
    for _, slot in ipairs(slots) do
      finish(slot, refusal)
    end
  elseif kind == 'split' then
    split(arrivals)
  else
    deliver(slots, table.concat(parts))
  end
end

function once.arrive()
  local id, short_name, kind, call, data, limit = arguments()
  id = tonumber(id)
  local place, size, obstacle = request.rank, job.world_size, job.lost or job.left
  if id ~= WHOLE_JOB then
    place = tonumber(read('HGET', GROUPS, id .. ' ' .. request.rank))
    if not place then
      return { 'invalid', NOT_IN_SUBGROUP }
    end
    local group = load(GROUPS, id)
    size, obstacle = group.size, group.broken
  end
  obstacle = job.abort or obstacle
  if obstacle then
    return blame(request.rank, obstacle)
  end

  local name = id .. ' ' .. short_name
  local field = arrival_field(name, place)
  if (load(ARRIVALS, field) or {}).lane then
    return { 'invalid', IN_ANOTHER_THREAD }
  end
  local round = load(ROUNDS, name) or { group = id, size = size, kind = kind, count = 0 }
  round.count = round.count + 1
  save(ARRIVALS, field, { lane = request.slot, rank = request.rank, call = call, data = data })
  save(ROUNDS, name, round)
  park({ kind = kind, round = name, place = place }, { short_name })
  if round.count == size then
    local arrivals = load_arrivals(name, round)
    close_round(name, round)
    decide(arrivals, kind, limit)
  end
end

local function leave_group(id, rank, obstacle)
  if write('HDEL', GROUPS, id .. ' ' .. rank) == 0 then
    return
  end
  local group = load(GROUPS, id)
  fail_rounds(obstacle, id)
  group.broken, group.holders = group.broken or obstacle, group.holders - 1
  if group.holders > 0 then
    return save(GROUPS, id, group)
  end
  write('HDEL', GROUPS, id, 'ranks ' .. id)
  remove_under(GROUP_KEYS .. id .. '/')
  remove_queues_under(GROUP_KEYS .. id .. '/')
end
