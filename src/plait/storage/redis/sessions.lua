-- Every operation on sessions, so that each is atomic. The first argument names it.
--
--   plait:ids             hash        app, user and session id -> number
--   plait:last_id         integer
--   plait:s:N             hash        the session's row
--   plait:s:N:events      list
--   plait:s:N:records     hash
--   plait:s:N:names       sorted set  the records' names, to find them by prefix
--   plait:s:N:marks       hash        name -> `at` as 16 sortable hex digits, then the index
--   plait:marks:INDEX     sorted set  the marks of an app's index, as `at`, number and name
--   plait:index:FILTERS   sorted set  the sessions that match, as time and number

local call = redis.call
local time = call('TIME')
local now = time[1] * 1000000 + time[2]

local taken = 0
local function take()
  taken = taken + 1
  return ARGV[taken]
end

local function take_list()
  local values = {}
  for i = 1, tonumber(take()) do values[i] = take() end
  return values
end

local function joined(a, b, c)
  return #a .. ':' .. a .. #b .. ':' .. b .. c
end

local function row_key(id)
  return 'plait:s:' .. id
end

-- Takes a session's key. Gives its number and its row's key, if it exists.
local function take_session()
  local id = call('HGET', 'plait:ids', joined(take(), take(), take()))
  return id, id and row_key(id)
end

local function position(updated_at, id)
  return string.format('%016.0f%016.0f', updated_at, id)
end

-- A filter is '=' and its value, or empty for any.
local function index_key(app, user, status, waiting_only)
  return 'plait:index:' .. waiting_only .. ':' .. joined(app, user, status)
end

-- Adds a session to, or removes it from, the index of every combination of filters that it matches.
local function index(id, add)
  local row = call('HMGET', row_key(id), 'app_name', 'user_id', 'status', 'waiting', 'updated_at')
  local member = position(row[5], id)
  for _, app in ipairs({'', '=' .. row[1]}) do
    for _, user in ipairs({'', '=' .. row[2]}) do
      for _, status in ipairs({'', '=' .. row[3]}) do
        for waiting_only = 0, tonumber(row[4]) do
          local key = index_key(app, user, status, waiting_only)
          if add then call('ZADD', key, 0, member) else call('ZREM', key, member) end
        end
      end
    end
  end
end

-- In the order of `StoredRow`.
local function stored(id)
  local key = row_key(id)
  local r = call('HMGET', key, 'app_name', 'user_id', 'session_id', 'head', 'status', 'waiting',
    'created_at', 'updated_at', 'token', 'revision', 'lease_until')
  return {r[1], r[2], r[3], r[4], r[5], tonumber(r[6]), call('LLEN', key .. ':events'),
    tonumber(r[7]), tonumber(r[8]), tonumber(id), r[9], tonumber(r[10]), r[11] - now}
end

local function is_leased(key)
  return tonumber(call('HGET', key, 'lease_until')) > now
end

local function names_between(key, low, high)
  return call('ZRANGEBYLEX', key .. ':names', '[' .. low, '(' .. high)
end

local function put(key, name, data)
  call('HSET', key .. ':records', name, data)
  call('ZADD', key .. ':names', 0, name)
end

local function drop(key, names)
  for _, name in ipairs(names) do
    call('HDEL', key .. ':records', name)
    call('ZREM', key .. ':names', name)
  end
end

local function records(key, names, first)
  local found = {}
  for i = first, #names do
    local data = call('HGET', key .. ':records', names[i])
    if data then found[#found + 1] = {names[i], data} end
  end
  return found
end

local function marks_key(app, index_name)
  return 'plait:marks:' .. joined(app, index_name, '')
end

local function mark_member(at, id, name)
  return at .. string.format('%016.0f', id) .. name
end

-- `mark` is in the form of `plait:s:N:marks`, or empty to remove the mark.
local function set_mark(id, name, mark)
  local key = row_key(id) .. ':marks'
  local app, old = call('HGET', row_key(id), 'app_name'), call('HGET', key, name)
  -- This comes first, so that a server that is out of memory refuses the whole change.
  if mark == '' then call('HDEL', key, name) else call('HSET', key, name, mark) end
  if old then call('ZREM', marks_key(app, old:sub(17)), mark_member(old:sub(1, 16), id, name)) end
  if mark ~= '' then call('ZADD', marks_key(app, mark:sub(17)), 0, mark_member(mark:sub(1, 16), id, name)) end
end

local function commit()
  local id, token, revision, span = take(), take(), take(), take()
  local changes, status, ranges = take_list(), take_list(), take_list()
  local deletes, puts, events, marks = take_list(), take_list(), take_list(), take_list()
  local key = row_key(id)
  local fence = call('HMGET', key, 'token', 'revision')
  if fence[1] ~= token or fence[2] ~= revision then return 0 end

  -- A server that is out of memory refuses a script only at its first write, and only if that adds data.
  call('HSET', key, 'lease_until', now + span, unpack(changes))
  if status[1] then
    index(id, false)
    call('HSET', key, 'status', status[1], 'waiting', status[2], 'updated_at', now)
    index(id, true)
  end
  for i = 1, #ranges, 2 do drop(key, names_between(key, ranges[i], ranges[i + 1])) end
  drop(key, deletes)
  for i = 1, #puts, 2 do put(key, puts[i], puts[i + 1]) end
  for _, event in ipairs(events) do call('RPUSH', key .. ':events', event) end
  for i = 1, #marks, 2 do set_mark(id, marks[i], marks[i + 1]) end
  return 1
end

local operations = {}

function operations.acquire()
  local id, key = take_session()
  local token, span, new_status = take(), take(), take()
  if not id then
    if new_status == '' then return false end
    local app, user, session = ARGV[2], ARGV[3], ARGV[4]
    id = call('INCR', 'plait:last_id')
    key = row_key(id)
    call('HSET', 'plait:ids', joined(app, user, session), id)
    call('HSET', key, 'app_name', app, 'user_id', user, 'session_id', session, 'head', '',
      'status', new_status, 'waiting', 0, 'created_at', now, 'updated_at', now,
      'revision', 0, 'stamp', 0, 'lease_until', 0)
    index(id, true)
  end
  if not is_leased(key) then
    call('HSET', key, 'token', token, 'lease_until', now + span, 'cancel', 0,
      'prior_stamp', call('HGET', key, 'stamp'))
  end
  return stored(id)
end

function operations.write()
  local applied = {}
  while taken < #ARGV do applied[#applied + 1] = commit() end
  return applied
end

function operations.stamps()
  return call('HMGET', row_key(take()), 'stamp', 'prior_stamp')
end

function operations.release()
  local id, key = take_session()
  if not id or call('HGET', key, 'token') ~= take() then return 0 end
  call('HSET', key, 'token', '', 'lease_until', 0)
  return 1
end

function operations.amend()
  local id, key = take_session()
  if not id then return 0 end
  local name, mark, data = take(), take(), take()
  if mark ~= '' then set_mark(id, name, mark) end
  if data then put(key, name, data) else drop(key, {name}) end
  return 1
end

function operations.request_cancel()
  local id, key = take_session()
  if not id or not is_leased(key) then return 0 end
  call('HSET', key, 'cancel', 1)
  return 1
end

function operations.cancel_requested()
  local tokens = {}
  while taken < #ARGV do
    local row = call('HMGET', row_key(take()), 'cancel', 'token')
    if row[1] == '1' then tokens[#tokens + 1] = row[2] end
  end
  return tokens
end

function operations.read()
  local id = take_session()
  return id and stored(id)
end

function operations.events()
  local id, key = take_session()
  return id and call('LRANGE', key .. ':events', take(), take()) or {}
end

function operations.get()
  local id, key = take_session()
  return id and records(key, ARGV, taken + 1) or {}
end

function operations.scan()
  local id, key = take_session()
  return id and records(key, names_between(key, take(), take()), 1) or {}
end

function operations.names()
  local id, key = take_session()
  return id and names_between(key, take(), take()) or {}
end

function operations.find()
  local key = index_key(take(), take(), take(), take())
  local below = position(take(), take())
  local rows = {}
  for i, member in ipairs(call('ZREVRANGEBYLEX', key, '(' .. below, '-', 'LIMIT', 0, take())) do
    rows[i] = stored(tonumber(string.sub(member, 17)))
  end
  return rows
end

function operations.marked()
  local key = marks_key(take(), take())
  local after, last, limit = mark_member(take(), take(), take()), take(), tonumber(take())
  local rows = {}
  while #rows < limit do
    local members = call('ZRANGEBYLEX', key, '(' .. after, '(' .. last .. '~', 'LIMIT', 0, math.min(limit - #rows, 1000))
    if not members[1] then break end
    for _, member in ipairs(members) do
      local id = tonumber(member:sub(17, 32))
      local row = call('HMGET', row_key(id), 'user_id', 'session_id')
      -- A process of an earlier release deletes a session without its marks.
      if row[1] then rows[#rows + 1] = {member:sub(1, 16), id, member:sub(33), row[1], row[2]} end
      after = member
    end
  end
  return rows
end

function operations.marks()
  local id, key = take_session()
  return id and call('HGETALL', key .. ':marks') or {}
end

-- From version 1 to 2: a session that was already waiting may have a deadline, so it gets the mark 'due'.
-- Each call does a batch, so that the server stays responsive, and returns the version.
function operations.migrate()
  if call('GET', 'plait:version') == '1' then
    local mark, after = take(), call('GET', 'plait:migrated_to') or ''
    local members = call('ZRANGEBYLEX', index_key('', '', '', 1), '(' .. after, '+', 'LIMIT', 0, 500)
    for _, member in ipairs(members) do set_mark(tonumber(member:sub(17)), 'due', mark) end
    if members[1] then
      call('SET', 'plait:migrated_to', members[#members])
    else
      call('SET', 'plait:version', 2)
      call('DEL', 'plait:migrated_to')
    end
  end
  return call('GET', 'plait:version')
end

function operations.delete()
  local id, key = take_session()
  if not id then return end
  index(id, false)
  for _, name in ipairs(call('HKEYS', key .. ':marks')) do set_mark(id, name, '') end
  call('HDEL', 'plait:ids', joined(ARGV[2], ARGV[3], ARGV[4]))
  call('UNLINK', key, key .. ':events', key .. ':records', key .. ':names')
end

return operations[take()]()
