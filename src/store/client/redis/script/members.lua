-- Leases, departures, events and job control.

local function title(rank, member)
  return member.process and say(JOINED_RANK, rank, member.process) or say(UNJOINED_RANK, rank)
end

local function announce(kind, rank, why)
  local event = cmsgpack.pack({ kind, rank or false, why })
  local next_event = job.first_event + write('RPUSH', EVENTS, event)
  for _, interest in ipairs(kind == 'left' and { 'all' } or { 'all', 'losses' }) do
    for _, slot in ipairs(waiting_for('events', interest)) do
      if kind ~= 'left' then
        blame(load(CALLS, slot).rank, { rank = rank })
      end
      finish(slot, { 'ok', next_event, kind, rank or false, why })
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
  for _, slot in ipairs(waiting_for('members', '')) do
    obstruct(slot, obstacle)
  end
end

local function fail_waits(obstacle)
  for _, slot in ipairs(read('HKEYS', PARKED)) do
    local call = load(CALLS, slot)
    if call.rank and (call.kind == 'value' or call.kind == 'keys' or call.kind == 'item') then
      obstruct(slot, obstacle)
    end
  end
  fail_waits_for_members(obstacle)
end

local function dropped(rank, cause)
  return { 'gone', say(DROPPED, rank, cause or PROCESS_ENDED) }
end

-- Records that a rank has left or, with a `cause`, is lost, and fails whatever needed it.
local function depart(rank, member, cause)
  local why = say(cause and WAS_LOST or HAS_LEFT, title(rank, member), cause)
  local obstacle = { rank = rank, why = why }
  local groups = member.groups
  write('ZREM', LEASES, rank)
  member.state, member.why, member.groups = cause and 'lost' or 'left', cause, {}
  if not member.gone_order then
    member.gone_order = job.departures or 0
    note('departures', member.gone_order + 1)
  end
  save(MEMBERS, rank, member)

  for _, id in ipairs(groups) do
    leave_group(id, rank, obstacle)
  end
  if cause or not member.transient then
    fail_rounds(obstacle, WHOLE_JOB)
    announce(member.state, rank, why)
  end
  if cause then
    fail_waits(obstacle)
  elseif not member.process then
    note('never_coming', job.never_coming or obstacle)
    fail_waits_for_members(obstacle)
  end
  local first = job[member.state]
  if member.transient then
    write('HDEL', MEMBERS, rank)
    note('joined', job.joined - 1)
  elseif not first or member.gone_order < load(MEMBERS, first.rank).gone_order then
    note(member.state, obstacle)
  end
end

-- As `depart`, for a rank that has not ended its own calls.
local function evict(rank, member, cause)
  for _, slot in ipairs(read('HKEYS', PARKED)) do
    if client_of(slot) == member.client then
      finish(slot, dropped(rank, cause))
    end
  end
  depart(rank, member, cause)
end

-- A client that has stopped listening is dead or reconnecting, so its lease is cut short. Any
-- heartbeat does this for the whole job, but not so often that a large job keeps Redis busy.
local function check_leases(now)
  if now >= (job.next_roll_call or 0) then
    local leases = read('ZRANGE', LEASES, 0, -1, 'WITHSCORES')
    note('next_roll_call', now + 50 + #leases)
    for index = 1, #leases, 2 do
      local rank = leases[index]
      local member = load(MEMBERS, rank)
      if not member.cut_off and not is_listening(member.client) then
        member.cut_off = true
        save(MEMBERS, rank, member)
        write('ZADD', LEASES, math.min(leases[index + 1], now + member.reconnect_ms), rank)
      end
    end
  end
  for _, rank in ipairs(read('ZRANGEBYSCORE', LEASES, '-inf', now)) do
    local member = load(MEMBERS, rank)
    evict(tonumber(rank), member, member.cut_off and CONNECTION_CLOSED .. ', and its lease ran out'
      or 'its lease ran out: ' .. say(NO_HEARTBEAT, member.lease_text))
  end
end

function repeatable.beat()
  local step, pause_ms = arguments()
  -- First, so that it also does what `allow_when_full` does.
  renew_keys()
  local now = now_ms()
  local member = request.rank and load(MEMBERS, request.rank)
  if member then
    if step ~= '' then
      member.step, member.active_at, member.endless_pause = step, now, nil
    end
    if pause_ms == 'endless' then
      member.endless_pause = true
    elseif pause_ms ~= '' then
      member.active_at, member.endless_pause = now + pause_ms, nil
    end
    member.cut_off = nil
    save(MEMBERS, request.rank, member)
    write('ZADD', LEASES, now + member.lease_ms, request.rank)
  end
  check_leases(now)
  return { 'ok', is_listening(request.client) and 1 or 0 }
end

function repeatable.leave()
  renew_keys()
  for number = 0, arguments() - 1 do
    forget(request.client .. ' ' .. number)
  end
  if request.rank then
    local member = load(MEMBERS, request.rank)
    member.calls_forgotten = true
    depart(request.rank, member)
  end
  return { 'ok' }
end

function repeatable.release_group()
  local id, member = tonumber((arguments())), load(MEMBERS, request.rank)
  allow_when_full()
  for index = #member.groups, 1, -1 do
    if member.groups[index] == id then
      table.remove(member.groups, index)
    end
  end
  save(MEMBERS, request.rank, member)
  local why = say(HAS_LEFT_SUBGROUP, title(request.rank, member))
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
  local member = load(MEMBERS, rank) or { groups = {} }
  if member.state ~= 'lost' and (cause or member.state ~= 'left') then
    evict(rank, member, cause)
  end
  return { 'ok' }
end

function once.abort()
  local code, message, printable = arguments()
  if not job.abort then
    local rank = request.rank
    local why = say(ABORTED, rank and title(rank, load(MEMBERS, rank)) or LAUNCHER, printable)
    allow_when_full()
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
  local now, members, waits, rounds = now_ms(), {}, {}, {}
  for _, rank in ipairs(read('HKEYS', MEMBERS)) do
    local member = load(MEMBERS, rank)
    local idle = now - (member.active_at or now)
    local paused = member.endless_pause or idle < 0
    members[#members + 1] = {
      rank, member.state, member.host or '', member.pid or 0, member.step or false,
      paused and 0 or idle, paused and 1 or 0, member.gone_order or false, member.told_of or false,
      member.why or '',
    }
  end
  for _, slot in ipairs(read('HKEYS', PARKED)) do
    local call = load(CALLS, slot)
    if call.rank and call.kind ~= 'events' then
      local kind = call.round and load(ROUNDS, call.round).kind or call.kind
      waits[#waits + 1] = { call.order, call.rank, kind, awaited(slot, call) }
    end
  end
  for _, name in ipairs(read('HKEYS', ROUNDS)) do
    local round = load(ROUNDS, name)
    local present = round_attendance(load_arrivals(name, round))
    rounds[#rounds + 1] = { round.group, round.kind, name:match(' (.*)'), present, ranks_of(round) }
  end
  local abort = { job.abort and { job.abort.rank or false, job.abort.code, job.abort.message } }
  return {
    'ok', job.world_size, job.stop_step or false, read('HLEN', VALUES), abort, members, waits,
    rounds,
  }
end
