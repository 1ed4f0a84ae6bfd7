-- All that a worker does to Redis, except to wait for entries. ARGV[2] is a JSON list of
-- operations, and the reply a JSON list of their results. Any operation can safely be repeated.
--
--   run:ID      a hash: info, status, thread, token, inbox, deadline, count, bytes, cancel, entry
--   frames:ID   a stream. Entry N-0 has a JSON list of frames, the last of which is number N.
--               Entry N-1 ends a run of N frames.
--   thread:KEY  the id of the thread's latest run
--   inbox:NAME  a stream that wakes one worker, with the ids of runs to cancel
--   queue       a stream with an entry for each live durable run, pending in the group `workers`.
--               A heartbeat claims it anew, so XAUTOCLAIM finds the runs that have no worker.
--   takers      there while some worker has lately looked for those

local call = redis.call
local prefix, timeout, ttl, max_bytes = unpack(cjson.decode(ARGV[1]))
local time = call('TIME') -- the one clock that all workers share
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local PAGE_BYTES = 262144
local queue, takers = prefix .. 'queue', prefix .. 'takers'
local operations = {}

local function is_live(run)
  return run and (run.status == 'running' or run.status == 'pending')
end

local function claim(entry, idle)
  call('XCLAIM', queue, 'workers', 'holder', 0, entry, 'IDLE', idle, 'FORCE', 'JUSTID')
end

local function dequeue(entry)
  call('XACK', queue, 'workers', entry)
  call('XDEL', queue, entry)
end

local function keep(run, span)
  call('PEXPIRE', run.key, span)
  call('PEXPIRE', run.frames, span)
  if run.thread and call('GET', run.thread) == run.id then call('PEXPIRE', run.thread, span) end
end

local function finish(run, ending)
  run.status = ending == 'lost' and 'error' or ending
  call('XADD', run.frames, run.count .. '-1', 'end', ending)
  call('HSET', run.key, 'status', run.status)
  if run.entry then dequeue(run.entry) end
  keep(run, ttl)
end

-- Whoever first looks at a run past its deadline ends it, unless a worker will take it over.
local function find(id)
  local key = prefix .. 'run:' .. id
  local status, thread, token, deadline, count, bytes, cancel, entry = unpack(call(
    'HMGET', key, 'status', 'thread', 'token', 'deadline', 'count', 'bytes', 'cancel', 'entry'))
  if not status then return nil end
  local run = {
    id = id, key = key, frames = prefix .. 'frames:' .. id, status = status, thread = thread,
    token = token, count = tonumber(count), bytes = tonumber(bytes), cancel = cancel,
    entry = entry, overdue = tonumber(deadline) <= now,
  }
  if is_live(run) and run.overdue and not (entry and call('EXISTS', takers) == 1) then
    finish(run, 'lost')
  end
  return run
end

local function held(id, token)
  local run = find(id)
  return is_live(run) and run.token == token and run
end

local function trim(run)
  local last
  while run.bytes > max_bytes * 0.75 do
    local entry = call('XRANGE', run.frames, last and '(' .. last or '-', '+', 'COUNT', 1)[1]
    if not entry then break end
    last, run.bytes = entry[1], run.bytes - #entry[2][2]
  end
  if last then call('XTRIM', run.frames, 'MINID', string.match(last, '%d+') .. '-1') end
end

local function renew(run)
  call('HSET', run.key, 'deadline', now + timeout)
  if run.entry then claim(run.entry, 0) end
  keep(run, timeout + ttl)
end

local function take_thread(thread, id)
  local latest = call('GET', thread)
  if latest and latest ~= id and is_live(find(latest)) then return false end
  call('SET', thread, id, 'PX', timeout + ttl)
  return true
end

function operations.open(id, token, inbox, info, thread, status, durable)
  if held(id, token) then return 'opened' end
  if find(id) then return 'exists' end
  local key = prefix .. 'run:' .. id
  if thread then
    thread = prefix .. 'thread:' .. thread
    if status == 'running' and not take_thread(thread, id) then return 'busy' end
    call('HSET', key, 'thread', thread)
  end
  call('HSET', key, 'info', info, 'status', status, 'token', token, 'inbox', inbox,
    'deadline', now + timeout, 'count', 0, 'bytes', 0)
  call('PEXPIRE', key, timeout + ttl)
  if durable then
    if call('EXISTS', queue) == 0 then call('XGROUP', 'CREATE', queue, 'workers', '$', 'MKSTREAM') end
    local entry = call('XADD', queue, '*', 'run', id)
    call('HSET', key, 'entry', entry)
    claim(entry, 0)
  end
  return 'opened'
end

function operations.begin(id, token)
  local run = held(id, token)
  if not run then return 'lost' end
  if run.thread and not take_thread(run.thread, id) then return 'busy' end
  call('HSET', run.key, 'status', 'running')
  return 'begun'
end

-- Adds the frames that follow number `after`, up to number `last`. False if the run is lost.
function operations.write(id, token, after, last, frames, ending)
  local run = find(id)
  if not run or run.token ~= token then return false end
  if not is_live(run) then
    local entry = call('XRANGE', run.frames, last .. '-1', '+')[1]
    return entry ~= nil and entry[2][2] ~= 'lost' -- a repeat of what has been written
  end
  if run.count < after then -- Redis came back with older data
    finish(run, 'lost')
    return false
  end
  if run.count < last then
    if run.bytes > max_bytes then trim(run) end -- first, so that the newest can be read
    call('XADD', run.frames, last .. '-0', 'frames', frames)
    call('HSET', run.key, 'count', last, 'bytes', run.bytes + #frames)
    if after == 0 then call('PEXPIRE', run.frames, timeout + ttl) end
    run.count = last
  end
  if ending then finish(run, ending) end
  return true
end

function operations.beat(id, token, count)
  local run = find(id)
  if not run or run.token ~= token then return 'lost' end
  if is_live(run) and run.count < count then finish(run, 'lost') end
  if not is_live(run) then return 'lost' end
  renew(run)
  return run.cancel and 'cancel' or 'held'
end

-- A durable run goes back to the queue. One that is `handed_over` can wait there for a worker.
function operations.abandon(id, token, handed_over)
  local run = held(id, token)
  if run and run.entry then
    call('HDEL', run.key, 'token')
    call('HSET', run.key, 'deadline', now + (handed_over and ttl or 0))
    claim(run.entry, timeout)
  elseif run then
    finish(run, 'lost')
  end
end

-- The ids of runs that have no worker. Each is offered again after the timeout, if still so.
function operations.orphans(limit)
  call('SET', takers, 1, 'PX', timeout + ttl)
  local ids, cursor = {}, '0-0'
  while #ids < limit and call('EXISTS', queue) == 1 do
    local reply = call('XAUTOCLAIM', queue, 'workers', 'taker', timeout, cursor, 'COUNT', limit - #ids)
    for _, entry in ipairs(reply[2]) do
      if is_live(find(entry[2][2])) then ids[#ids + 1] = entry[2][2] else dequeue(entry[1]) end
    end
    cursor = reply[1]
    if cursor == '0-0' then break end
  end
  return #ids > 0 and ids
end

-- How many frames the run has, or false if it is no orphan.
function operations.reopen(id, token, inbox)
  local run = find(id)
  if not is_live(run) or (run.token and run.token ~= token and not run.overdue) then return false end
  call('HSET', run.key, 'token', token, 'inbox', inbox)
  renew(run)
  return run.count
end

function operations.get(id)
  local run = find(id)
  return run and { call('HGET', run.key, 'info'), run.status, run.cancel }
end

function operations.latest(thread)
  local id = call('GET', prefix .. 'thread:' .. thread)
  return id and operations.get(id)
end

-- How many frames a live run has. False for any other.
function operations.progress(id)
  local run = find(id)
  return is_live(run) and run.count
end

-- Whether the reader is level with a live run, then entries. False if there is no such cursor.
function operations.read(id, after)
  local run = find(id)
  if not run or tonumber(after) < 0 or tonumber(after) > run.count then return false end
  local reply = { is_live(run) and tonumber(after) == run.count }
  local cursor, bytes = after .. '-0', 0
  repeat
    local entries = call('XRANGE', run.frames, '(' .. cursor, '+', 'COUNT', 8)
    for _, entry in ipairs(entries) do
      reply[#reply + 1], cursor, bytes = entry, entry[1], bytes + #entry[2][2]
    end
  until #entries < 8 or bytes > PAGE_BYTES or #reply > 256
  return reply
end

function operations.wake(inbox, id)
  call('XADD', inbox, 'MAXLEN', '~', 1000, '*', 'cancel', id or '')
  call('PEXPIRE', inbox, timeout)
end

function operations.cancel(id)
  local run = find(id)
  if is_live(run) then
    call('HSET', run.key, 'cancel', 1) -- for the next heartbeat, should the inbox be missed
    operations.wake(call('HGET', run.key, 'inbox'), id)
  end
end

local results = {}
for index, operation in ipairs(cjson.decode(ARGV[2])) do
  local ok, result = pcall(operations[operation[1]], unpack(operation, 2))
  if not ok then result = { error = type(result) == 'table' and result.err or result } end
  results[index] = result or false
end
return cjson.encode(results)
