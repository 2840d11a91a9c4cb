-- Leases, departures, events and job control.

local function title(rank, seat)
  return seat.process and say(JOINED_RANK, rank, seat.process) or say(UNJOINED_RANK, rank)
end

local function announce(kind, rank, why)
  local event = cmsgpack.pack({ kind, rank or false, why })
  local next_event = job.first_event + write('RPUSH', EVENTS, event)
  for _, interest in ipairs(kind == 'left' and { 'all' } or { 'all', 'losses' }) do
    for _, lane in ipairs(waiting_for('events', interest)) do
      if kind ~= 'left' then
        blame(load(CALLS, lane).rank, { rank = rank })
      end
      finish(lane, { 'ok', next_event, kind, rank or false, why })
    end
  end
end

function repeatable.events()
  local from, interest = arguments()
  local skipped = math.max(from - job.first_event, 0)
  local reply, count, first_loss = { 'ok', 0 }, 0, nil
  for index, packed in ipairs(read('LRANGE', EVENTS, skipped, -1)) do
    local event = cmsgpack.unpack(packed)
    if count < MAX_EVENTS_IN_REPLY and (interest == 'all' or event[1] ~= 'left') then
      count, reply[2] = count + 1, job.first_event + skipped + index
      reply[#reply + 1], reply[#reply + 2], reply[#reply + 3] = unpack(event)
      first_loss = first_loss or event[1] ~= 'left' and event
    end
  end
  if count > 0 then
    blame(request.rank, { rank = first_loss and first_loss[2] })
    return reply
  end
  park({ kind = 'events' }, { interest })
end

local function fail_waits_for_members(obstacle)
  for _, lane in ipairs(waiting_for('members', '')) do
    obstruct(lane, obstacle)
  end
end

local function fail_waits(obstacle)
  for _, lane in ipairs(read('HKEYS', PARKED)) do
    local call = load(CALLS, lane)
    if call.rank and (call.kind == 'value' or call.kind == 'keys' or call.kind == 'item') then
      obstruct(lane, obstacle)
    end
  end
  fail_waits_for_members(obstacle)
end

local function dropped(rank, cause)
  return { 'gone', say(DROPPED, rank, cause or PROCESS_ENDED) }
end

-- Records that a rank has left or, with a `cause`, is lost, and fails whatever needed it.
local function depart(rank, seat, cause)
  local obstacle = { rank = rank, why = say(cause and WAS_LOST or HAS_LEFT, title(rank, seat), cause) }
  local groups = seat.groups
  write('ZREM', LEASES, rank)
  seat.state, seat.why, seat.groups = cause and 'lost' or 'left', cause, {}
  if not seat.gone_order then
    seat.gone_order = job.departures or 0
    note('departures', seat.gone_order + 1)
  end
  save(MEMBERS, rank, seat)

  for _, id in ipairs(groups) do
    leave_group(id, rank, obstacle)
  end
  if cause or not seat.transient then
    fail_rounds(obstacle, WHOLE_JOB)
    announce(seat.state, rank, obstacle.why)
  end
  if cause then
    fail_waits(obstacle)
  elseif not seat.process then
    note('never_coming', job.never_coming or obstacle)
    fail_waits_for_members(obstacle)
  end
  local first = job[seat.state]
  if seat.transient then
    write('HDEL', MEMBERS, rank)
    note('joined', job.joined - 1)
  elseif not first or seat.gone_order < load(MEMBERS, first.rank).gone_order then
    note(seat.state, obstacle)
  end
end

-- As `depart`, for a rank that has not ended its own calls.
local function evict(rank, seat, cause)
  for _, lane in ipairs(read('HKEYS', PARKED)) do
    if client_of(lane) == seat.client then
      finish(lane, dropped(rank, cause))
    end
  end
  depart(rank, seat, cause)
end

-- A client that has stopped listening is dead or reconnecting, so its lease is cut short. Any
-- heartbeat does this for the whole job, but not so often that a large job keeps Redis busy.
local function check_leases(now)
  if now >= (job.next_roll_call or 0) then
    local leases = read('ZRANGE', LEASES, 0, -1, 'WITHSCORES')
    note('next_roll_call', now + 50 + #leases)
    for index = 1, #leases, 2 do
      local rank = leases[index]
      local seat = load(MEMBERS, rank)
      if not seat.cut_off and not is_listening(seat.client) then
        seat.cut_off = true
        save(MEMBERS, rank, seat)
        write('ZADD', LEASES, math.min(leases[index + 1], now + seat.reconnect_ms), rank)
      end
    end
  end
  for _, rank in ipairs(read('ZRANGEBYSCORE', LEASES, '-inf', now)) do
    local seat = load(MEMBERS, rank)
    evict(tonumber(rank), seat, seat.cut_off and CONNECTION_CLOSED .. ', and its lease ran out'
      or 'its lease ran out: ' .. say(NO_HEARTBEAT, seat.lease_text))
  end
end

function repeatable.beat()
  local step, pause_ms = arguments()
  -- First, because a Redis that is full lets a script add data only after another kind of write.
  for _, key in ipairs(KEYS) do
    read('PEXPIRE', key, job.expiry_ms)
  end
  local now = now_ms()
  local seat = request.rank and load(MEMBERS, request.rank)
  if seat then
    if step ~= '' then
      seat.step, seat.active_at, seat.endless_pause = step, now, nil
    end
    if pause_ms == 'endless' then
      seat.endless_pause = true
    elseif pause_ms ~= '' then
      seat.active_at, seat.endless_pause = now + pause_ms, nil
    end
    seat.cut_off = nil
    save(MEMBERS, request.rank, seat)
    write('ZADD', LEASES, now + seat.lease_ms, request.rank)
  end
  check_leases(now)
  return { 'ok' }
end

function repeatable.leave()
  for number = 0, arguments() - 1 do
    forget(request.client .. ' ' .. number)
  end
  if request.rank then
    depart(request.rank, load(MEMBERS, request.rank))
  end
  return { 'ok' }
end

function repeatable.release_group()
  local id, seat = tonumber((arguments())), load(MEMBERS, request.rank)
  for index = #seat.groups, 1, -1 do
    if seat.groups[index] == id then
      table.remove(seat.groups, index)
    end
  end
  save(MEMBERS, request.rank, seat)
  local why = say(HAS_LEFT_SUBGROUP, title(request.rank, seat))
  leave_group(id, request.rank, { rank = request.rank, why = why })
  return { 'ok' }
end

function repeatable.wait_for_members()
  if job.complete then
    return { 'ok' }
  end
  local obstacle = job.abort or job.lost or job.never_coming
  if obstacle then
    return blame(request.rank, obstacle)
  end
  park({ kind = 'members' }, { '' })
end

local function presence_in_job(rank)
  return (load(MEMBERS, rank) or {}).process and PRESENT or NEVER_CAME
end

function once.settle()
  local rank, cause = arguments()
  rank = tonumber(rank)
  if rank >= job.world_size then
    return { 'invalid', say(NO_SUCH_RANK, rank, job.world_size) }
  end
  local seat = load(MEMBERS, rank) or { groups = {} }
  if seat.state ~= 'lost' and (cause or seat.state ~= 'left') then
    evict(rank, seat, cause)
  end
  return { 'ok' }
end

function once.abort()
  local code, message, printable = arguments()
  if not job.abort then
    local rank = request.rank
    local why = say(ABORTED, rank and title(rank, load(MEMBERS, rank)) or LAUNCHER, printable)
    note('abort', { rank = rank, why = why, code = code, message = message })
    fail_rounds(job.abort)
    fail_waits(job.abort)
    announce('aborted', rank, why)
  end
  return { 'ok' }
end

-- Steps come as 20 digits, since Lua's numbers cannot hold them. No rank can be past the stop step
-- when it is chosen, so all of them reach it.
function repeatable.stop()
  local requested, step, next_step = arguments()
  local uncleared = job.first_uncleared_step or string.rep('0', 20)
  if requested == '1' then
    note('stop_step', job.stop_step or uncleared)
  end
  local stop = step and job.stop_step and step >= job.stop_step
  if step and not stop and next_step > uncleared then
    note('first_uncleared_step', next_step)
  end
  return { 'ok', stop and 1 or 0 }
end

function repeatable.status()
  local now, seats, waits, rounds = now_ms(), {}, {}, {}
  for _, rank in ipairs(read('HKEYS', MEMBERS)) do
    local seat = load(MEMBERS, rank)
    local idle = now - (seat.active_at or now)
    local paused = seat.endless_pause or idle < 0
    seats[#seats + 1] = {
      rank, seat.state, seat.host or '', seat.pid or 0, seat.step or false, paused and 0 or idle,
      paused and 1 or 0, seat.gone_order or false, seat.told_of or false, seat.why or '',
    }
  end
  for _, lane in ipairs(read('HKEYS', PARKED)) do
    local call = load(CALLS, lane)
    if call.rank and call.kind ~= 'events' then
      local kind = call.round and load(ROUNDS, call.round).kind or call.kind
      waits[#waits + 1] = { call.order, call.rank, kind, awaited(lane, call) }
    end
  end
  for _, name in ipairs(read('HKEYS', ROUNDS)) do
    local round = load(ROUNDS, name)
    local present = round_attendance(load_arrivals(name, round))
    rounds[#rounds + 1] = { round.group, round.kind, name:match(' (.*)'), present, ranks_of(round) }
  end
  local abort = { job.abort and { job.abort.rank or false, job.abort.code, job.abort.message } }
  return {
    'ok', job.world_size, job.stop_step or false, read('HLEN', VALUES), abort, seats, waits, rounds,
  }
end
