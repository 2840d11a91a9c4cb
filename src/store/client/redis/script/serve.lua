-- The entry point.

local function give_up(call)
  local reply
  allow_when_full()
  if call.round then
    reply = round_timed_out(call.round, call.place)
  elseif call.kind == 'members' then
    reply = { 'timeout', attendance(job.world_size, presence_in_job) }
  else
    reply = { 'timeout', awaited(request.slot, call) }
  end
  if call.rank and call.kind ~= 'events' and not load(MEMBERS, call.rank).transient then
    note('gave_up', true)
  end
  release(request.slot, call)
  save(CALLS, request.slot, { serial = call.serial, rank = call.rank, reply = reply })
  return reply
end

local function outcome(call)
  if call.result then
    return { 'ok', read('HGET', RESULTS, call.result) }
  end
  return call.reply or request.may_wait and { 'parked' } or give_up(call)
end

local function serve()
  if request.operation == 'join' then
    return join()
  end
  local member = request.rank and load(MEMBERS, request.rank)
  -- Serial 0 is for requests that take no slot.
  local call = request.serial > 0 and load(CALLS, request.slot)
  local damage = find_damage(member, call) or job.id ~= request.job_id and JOB_GONE
  local is_stranger = request.rank and not (member and member.client == request.client)
  if is_stranger then
    damage = damage or find_lost_join()
  elseif not (member and member.calls_forgotten) then
    -- Also for a rank that was dropped: in older data, its lease may have run out.
    damage = damage or find_lost_write(call)
  end

  if damage then
    return { 'gone', damaged(damage) }
  elseif is_stranger then
    return { 'gone', 'this rank was given up as lost, and the job has gone on without it' }
  elseif member and member.state ~= 'connected' then
    return dropped(request.rank, member.why)
  elseif call and call.serial == request.serial then
    return outcome(call)
  elseif call and call.serial > request.serial then
    return { 'invalid', 'this copy of a request came late, on a connection that was given up' }
  elseif call and (call.kind or call.result) then
    vacate(request.slot, call, call.serial)
  end

  local reply = (once[request.operation] or repeatable[request.operation])()
  if not reply then
    return outcome(load(CALLS, request.slot))
  elseif once[request.operation] then
    save(CALLS, request.slot, { serial = request.serial, rank = request.rank, reply = reply })
  end
  return reply
end

local reply = serve()
commit()
if not next(written) then
  refuse_on_replica()
end
return reply
