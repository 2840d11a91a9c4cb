-- Redis can evict any one of a job's keys, and a key that is gone looks like an empty one. So the
-- job's record is followed by an inventory: a bit for each key that exists. A client of the first
-- release empties keys without keeping it, but drops it by joining, and the job then goes without.

local KEY_GONE = 'its key %s was evicted, deleted or expired; set maxmemory-policy noeviction'
local JOB_GONE = 'it was restarted or flushed, or keys were evicted, deleted or expired; '
  .. 'set maxmemory-policy noeviction, and appendonly yes to outlast a restart'
local WRITES_GONE = 'it went back to older data, as after a fail-over or a restart; '
  .. 'set appendonly yes and appendfsync always to outlast a restart'

local function listed_keys()
  local keys = {}
  for index = 2, #KEYS do
    if bit.band(inventory, 2 ^ index) ~= 0 then
      keys[#keys + 1] = KEYS[index]
    end
  end
  return keys
end

-- Without an inventory, what is left shows most of what should be there.
local function implied_keys(member, call)
  local keys = {}
  local function need(condition, key, twin)
    if condition then
      keys[#keys + 1], keys[#keys + 2] = key, twin
    end
  end
  local someone_waits = read('EXISTS', PARKED, WAITERS) > 0
  need(read('EXISTS', ROUNDS, ARRIVALS) > 0, ROUNDS, ARRIVALS)
  need(someone_waits, PARKED, WAITERS)
  need(someone_waits, CALLS)
  need(call and call.result, RESULTS)
  need(job.joined > 0, MEMBERS)
  need(member and #member.groups > 0, GROUPS)
  need(job.left or job.lost or job.abort, EVENTS)
  return keys
end

-- The arguments are the requester's records, if it has any.
local function missing_key(member, call)
  if not inventory then
    -- A client of the first release makes these anew, so being there is not enough.
    local surplus = read('HLEN', VALUES) - read('ZCARD', INDEX)
    if surplus ~= 0 then
      return surplus < 0 and VALUES or INDEX
    elseif member and member.state == 'connected' and not read('ZSCORE', LEASES, request.rank) then
      return LEASES
    end
  end
  local keys = inventory and listed_keys() or implied_keys(member, call)
  if #keys > 0 and read('EXISTS', unpack(keys)) < #keys then
    for _, key in ipairs(keys) do
      if read('EXISTS', key) == 0 then
        return key
      end
    end
  end
end

-- Keeps the finding, for all to hear. Clients of the first release notice only the new id.
local function condemn(damage)
  allow_when_full()
  note('damage', damage)
  note('id', request.client .. ' found damage')
  return damage
end

-- Why the job cannot be trusted, if so.
local function find_damage(member, call)
  if not job or job.damage then
    return job and job.damage or JOB_GONE
  end
  local key = missing_key(member, call)
  return key and condemn(KEY_GONE:format(key))
end

-- Whether the slot of one of the client's latest writes has gone back to before it.
local function find_lost_write(call)
  local damage
  for number, serial in request.receipts:gmatch('(%d+):(%d+)') do
    local slot, confirmed = request.client .. ' ' .. number, tonumber(serial)
    local latest = slot == request.slot and call or load(CALLS, slot)
    if latest and (latest.serial < confirmed or latest.serial == confirmed and latest.kind) then
      return condemn(WRITES_GONE)
    elseif not latest and inventory then
      -- A client of the first release may have removed the record. So has a client that has left,
      -- whose late requests must not end the job; only of a rank is it known that it has not.
      damage = request.rank and condemn(WRITES_GONE) or WRITES_GONE
    end
  end
  return damage
end

-- For a rank whose record is not there. Only a new run removes it, after the event of its departure,
-- so `first_event` tells the runs apart. A transient rank's goes sooner, and its ticket names no run.
local function find_lost_join()
  return request.run and job.first_event <= request.run and condemn(WRITES_GONE)
end

local function damaged(damage)
  return 'it no longer holds the job: ' .. damage
end

-- Makes the keys that were written expire with the record, and stores that and the inventory.
local function commit()
  if not (job_changed or next(written)) then
    return
  end
  local before, life_ms = inventory, read('PTTL', JOB)
  life_ms = life_ms < 0 and job.expiry_ms or math.max(life_ms, 1)
  for index = 2, #KEYS do
    if written[KEYS[index]] then
      local exists = read('PEXPIRE', KEYS[index], life_ms)
      inventory = inventory and bit.band(inventory, bit.bnot(2 ^ index)) + exists * 2 ^ index
    end
  end
  if job_changed or inventory ~= before then
    local trailer = inventory and cmsgpack.pack(inventory) or ''
    read('SET', JOB, cmsgpack.pack(job) .. trailer, 'PX', life_ms)
  end
end

-- A replica answers from data that is old, or not there yet, but turns away even a write of nothing.
-- A primary that takes no writes for now may still be read.
local function refuse_on_replica()
  -- Redis 6.2 would log an empty transaction.
  redis.set_repl(redis.REPL_NONE)
  local probe = redis.pcall('HDEL', CALLS, '')
  if type(probe) == 'table' and probe.err:find('READONLY') then
    -- Again, to fail in Redis's own words.
    read('HDEL', CALLS, '')
  end
end
