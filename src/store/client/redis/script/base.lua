-- The files of this folder are joined into one script, which serves one request atomically.
-- A reply is a list: a word for the outcome, and then its items. Constants that are not defined
-- here, and the sentences of `store/wording.rs`, are filled in by `source` in `mod.rs`.

local JOB = KEYS[1]       -- string: the record of the job, and its inventory (see `damage.lua`)
local VALUES = KEYS[2]    -- hash: key -> value
local INDEX = KEYS[3]     -- sorted set: the keys, for listing by prefix
local QUEUES = KEYS[4]    -- hash: the ends of each queue, and its items
local CALLS = KEYS[5]     -- hash: slot -> the record of its latest call
local PARKED = KEYS[6]    -- hash: slot -> the names that its call waits for
local WAITERS = KEYS[7]   -- sorted set: topic .. order .. slot
local RESULTS = KEYS[8]   -- hash: large results that several calls share, and their counts
local ROUNDS = KEYS[9]    -- hash: round -> its record
local ARRIVALS = KEYS[10] -- hash: place and round -> the record of an arrival
local GROUPS = KEYS[11]   -- hash: subgroups, their ranks, and each rank's place
local MEMBERS = KEYS[12]  -- hash: rank -> its record
local LEASES = KEYS[13]   -- sorted set: the connected ranks, by the end of their leases
local EVENTS = KEYS[14]   -- list: departures, losses and the abort

-- A client is known by the channel on which it listens. Each of its calls that run at one time has
-- a slot, and a serial number that grows along that slot. The receipts name its latest writes, and
-- the ticket is what `join` gave it.
local run, job_id = ARGV[4]:match('^(%d*) (.*)$')
local request = {
  operation = ARGV[1],
  client = ARGV[2],
  rank = tonumber(ARGV[3]),
  job_id = job_id,
  run = tonumber(run or ''),
  slot = ARGV[2] .. ' ' .. ARGV[5],
  serial = tonumber(ARGV[6]),
  may_wait = ARGV[7] == '1',
  receipts = ARGV[8],
}
local FIRST_ARGUMENT = 9

local function arguments()
  return unpack(ARGV, FIRST_ARGUMENT)
end

local read = redis.call
local written = {}

local function write(command, key, ...)
  written[key] = true
  return redis.call(command, key, ...)
end

local function load(key, field)
  local packed = read('HGET', key, field)
  return packed and cmsgpack.unpack(packed) or nil
end

local function save(key, field, record)
  write('HSET', key, field, cmsgpack.pack(record))
end

local function now_ms()
  local time = read('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local job, inventory = cmsgpack.unpack(read('GET', JOB) or '')
local job_changed = false

local function note(field, value)
  job[field] = value
  job_changed = true
end

-- A Redis that is full lets a script add data only after another kind of write. No slot has this name.
local function allow_when_full()
  read('HDEL', CALLS, '')
end

-- Only this lengthens the life of a key, so that all of them expire together.
local function renew_keys()
  for _, key in ipairs(KEYS) do
    read('PEXPIRE', key, job.expiry_ms)
  end
end

local function next_number()
  note('counter', job.counter + 1)
  return job.counter
end

-- The members of a sorted set that start with a prefix.
local function starting_with(key, prefix, limit)
  local last = #prefix
  while last > 0 and prefix:byte(last) == 255 do
    last = last - 1
  end
  local stop = '+'
  if last > 0 then
    stop = '(' .. prefix:sub(1, last - 1) .. string.char(prefix:byte(last) + 1)
  end
  return read('ZRANGEBYLEX', key, '[' .. prefix, stop, 'LIMIT', 0, limit or -1)
end

-- The parts fill the sentence's gaps in order.
local function say(sentence, ...)
  return sentence:gsub('%b{}', '%%s'):format(...)
end

local function over_limit(what, size, limit)
  return size > tonumber(limit) and { 'limit', say(OVER_LIMIT, what, size, limit) }
end

-- Who has come, in runs: a presence, and for how many places in a row it holds.
local function attendance(size, presence_at)
  local runs = {}
  for place = 0, size - 1 do
    local presence = presence_at(place)
    if runs[#runs - 1] ~= presence then
      runs[#runs + 1], runs[#runs + 2] = presence, 0
    end
    runs[#runs] = runs[#runs] + 1
  end
  return runs
end

-- The reply for a rank that has met an obstacle: { rank = whom to blame, why = a sentence }.
local function blame(rank, obstacle)
  local member = rank and obstacle.rank and rank ~= obstacle.rank and load(MEMBERS, rank)
  if member and not member.told_of then
    member.told_of = obstacle.rank
    save(MEMBERS, rank, member)
  end
  return { 'peer_lost', obstacle.why, obstacle.attendance }
end

-- Each returns a reply, or nothing once it has parked the call. The reply of one in `once` is kept,
-- to be given again if the request is repeated; the others can safely run twice.
local once, repeatable = {}, {}
