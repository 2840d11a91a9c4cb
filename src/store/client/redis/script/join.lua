-- Admission. A rank is claimed once in each run of a job, and a new run starts with nothing from
-- the old one. So a claim that cannot belong to the present run waits until that run is over.

local function any_member_listens()
  for index = 0, read('ZCARD', LEASES) - 1 do
    if is_listening(load(MEMBERS, read('ZREVRANGE', LEASES, index, index)[1]).client) then
      return true
    end
  end
  return false
end

local function new_record(id, counter, first_event)
  job = { id = id, counter = counter, first_event = first_event, expiry_ms = 0, world_size = 0 }
  note('joined', 0)
end

-- The calls of clients that use keys only carry over.
local function clear_run()
  for _, slot in ipairs(read('HKEYS', CALLS)) do
    if load(CALLS, slot).rank then
      forget(slot)
    end
  end
  new_record(job.id, job.counter, job.first_event + read('LLEN', EVENTS))
  for _, key in ipairs({ VALUES, INDEX, QUEUES, ROUNDS, ARRIVALS, GROUPS, MEMBERS, LEASES, EVENTS }) do
    write('UNLINK', key)
  end
end

local function lowest_connected()
  local lowest = math.huge
  for _, rank in ipairs(read('ZRANGE', LEASES, 0, -1)) do
    lowest = math.min(lowest, tonumber(rank))
  end
  return title(lowest, load(MEMBERS, lowest))
end

local function not_yet(why)
  return { 'not_yet', 'an earlier run of the job is not over: ' .. why }
end

local WRONG_TOKEN = { 'refused', "the token is not the one that the job's ranks gave" }

-- Why the claim cannot join a run that has a live member.
local function refusal(claim, holder)
  local rank, ended = request.rank, job.abort or job.lost
  if ended then
    return not_yet(ended.why .. '; ' .. lowest_connected() .. ' is still connected')
  elseif holder and not (holder.state == 'connected' and is_listening(holder.client)) then
    return not_yet(title(rank, holder) .. ' has gone, and other ranks are still connected')
  elseif claim.token ~= job.token then
    return WRONG_TOKEN
  elseif claim.world_size ~= job.world_size then
    local claimant, size = title(rank, claim), claim.world_size
    return { 'refused', say(OTHER_WORLD_SIZE, claimant, size, lowest_connected(), job.world_size) }
  elseif holder then
    return { 'refused', say(RANK_TAKEN, rank, holder.process, claim.process) }
  end
end

local function make_room(claim)
  local holder = load(MEMBERS, request.rank)
  if any_member_listens() then
    return refusal(claim, holder)
  end
  local differs = holder or claim.world_size ~= job.world_size or claim.token ~= job.token
  local connected = read('ZRANGE', LEASES, 0, -1)
  if #connected > 0 and not differs then
    return not_yet(lowest_connected() .. ' has lost its connection, but not yet its lease')
  end
  for _, rank in ipairs(connected) do
    evict(tonumber(rank), load(MEMBERS, rank), 'its connection closed, and the job was run again')
  end
  -- A rank may come after the others have left in good order. Transient ranks leave no run behind.
  if read('HLEN', MEMBERS) > 0 and (differs or job.lost or job.gave_up) or job.abort then
    clear_run()
  end
end

local function claim_rank(claim, now)
  claim.client, claim.state, claim.active_at, claim.groups = request.client, 'connected', now, {}
  save(MEMBERS, request.rank, claim)
  write('ZADD', LEASES, now + claim.lease_ms, request.rank)
  note('world_size', claim.world_size)
  note('token', claim.token)
  note('joined', job.joined + 1)
  if job.joined == job.world_size then
    note('complete', true)
    for _, slot in ipairs(waiting_for('members', '')) do
      finish(slot, { 'ok' })
    end
  end
end

-- The first release lets a job's keys expire up to a heartbeat apart. True too if there are none.
local function is_expiring(expiry_ms)
  for _, key in ipairs(KEYS) do
    if read('PTTL', key) > math.min(expiry_ms / 4, 5000) then
      return false
    end
  end
  return true
end

-- As `any_member_listens`, for a job that may have lost its leases.
local function is_in_use()
  for _, packed in ipairs(read('HVALS', MEMBERS)) do
    local member = cmsgpack.unpack(packed)
    if member.state == 'connected' and is_listening(member.client) then
      return true
    end
  end
  return false
end

-- Without the members, only a lease shows that a run may go on. A rank that holds one is no newcomer.
local function may_be_awaited(now)
  return read('EXISTS', MEMBERS) == 0 and read('ZCOUNT', LEASES, now, '+inf') > 0
    and not (request.rank and read('ZSCORE', LEASES, request.rank))
end

-- Whether what is left of a damaged job shows a run that the claim cannot belong to, as in
-- `make_room`. The claim would have started a new run anyway, so it misses nothing.
local function starts_anew(claim)
  local differs = job and (claim.world_size ~= job.world_size or claim.token ~= job.token)
  return read('HEXISTS', MEMBERS, request.rank) == 1 or read('EXISTS', LEASES) == 1
    or job and (job.joined >= claim.world_size or job.lost or job.abort)
    or job and job.joined > 0 and (differs or job.gave_up)
end

local function join()
  local expiry_ms, token, record = arguments()
  local claim, now = cjson.decode(record), now_ms()
  local is_member = request.rank and not claim.transient
  claim.token = token
  if not job or job.damage or missing_key() then
    local is_over = is_expiring(job and job.expiry_ms or expiry_ms) or is_member and starts_anew(claim)
    if not is_over or is_in_use() then
      local advice = '. To start it afresh before it expires, delete ' .. JOB:sub(1, -4) .. '*'
      return { 'peer_lost', damaged(find_damage()) .. advice }
    elseif may_be_awaited(now) then
      return not_yet(damaged(find_damage()))
    end
    read('UNLINK', unpack(KEYS))
    new_record(request.client, 0, 0)
    inventory = 0
  end
  local is_repeat = request.rank and (load(MEMBERS, request.rank) or {}).client == request.client
  check_leases(now)
  if not request.rank then
    if token ~= job.token and any_member_listens() then
      return WRONG_TOKEN
    end
  elseif not is_repeat then
    local reply = make_room(claim)
    if reply then
      return reply
    end
    claim_rank(claim, now)
  end
  note('expiry_ms', math.max(job.expiry_ms, tonumber(expiry_ms)))
  renew_keys()
  return { 'ok', (is_member and job.first_event or '') .. ' ' .. job.id }
end
