"""The Lua that the server runs. Every request is one of these scripts."""

from __future__ import annotations

from typing import Final

# The clock alone cannot show that a write has been lost, as other writes may have made up the
# count. But a writer that has lost one is refused from then on, so its own entry stays behind.
_OPENING = """
local key = KEYS[1]
local token, clock, written, last = unpack(
  redis.call('HMGET', key, 'token', 'clock', 'written', 'last'))
if not token then return {'missing'} end
if token ~= ARGV[1] then return {'changed', token, redis.call('HGET', key, 'header')} end
if tonumber(clock) < tonumber(ARGV[2]) then return {'behind'} end
if ARGV[3] ~= '' and ARGV[3] ~= last then
  local writer, at = string.match(ARGV[3], '(%S+) (%d+)')
  if tonumber(redis.call('HGET', key, writer) or 0) < tonumber(at) then return {'behind'} end
end

local function cells_of(at)
  local start, stop, width = tonumber(ARGV[at + 1]), tonumber(ARGV[at + 2]), tonumber(ARGV[at + 3])
  local names, cells, zeros = {}, {}, nil
  for place in string.gmatch(ARGV[at + 4], '%d+') do names[#names + 1] = ARGV[at] .. place end
  for first = 1, #names, 1000 do
    local found = redis.call('HMGET', key, unpack(names, first, math.min(first + 999, #names)))
    for n, cell in ipairs(found) do
      if stop < 0 then cell = cell or ''
      elseif not cell then zeros = zeros or string.rep('\\0', stop - start); cell = zeros
      elseif #cell ~= width then return nil
      elseif stop - start < width then cell = string.sub(cell, start + 1, stop) end
      cells[first + n - 1] = cell
    end
  end
  return cells, stop < 0
end
"""

_READ = """
local reply = {'ok', clock, last or '', written}
for at = 4, #ARGV, 5 do
  local cells, uneven = cells_of(at)
  if not cells then return {'damaged'} end
  reply[#reply + 1] = uneven and cells or table.concat(cells)
end
return reply
"""

# A server that is out of memory refuses a script's first write or none, so that one comes first.
_WRITE = """
local writes_from = 12 + 7 * ARGV[11]
for at = 12, writes_from - 1, 7 do
  if ARGV[at + 5] ~= clock then
    local cells, uneven = cells_of(at)
    if not cells then return {'damaged'} end
    for n = 1, uneven and #cells or 0 do cells[n] = #cells[n] .. ':' .. cells[n] end
    if redis.sha1hex(table.concat(cells)) ~= ARGV[at + 6] then return {'outdated'} end
  end
end

clock = redis.call('HINCRBY', key, 'clock', 1)
last = string.format('%s %d', ARGV[4], clock)
redis.call('HSET', key, 'last', last, ARGV[4], string.format('%d', clock))
local appended, capacity = tonumber(ARGV[5]), tonumber(ARGV[6])
if appended > 0 then redis.call('HINCRBY', key, 'written', ARGV[5]) end
if ARGV[7] ~= '' then redis.call('HSET', key, 'written', ARGV[7]) end
if ARGV[8] ~= '' then redis.call('HSET', key, 'token', ARGV[8], 'header', ARGV[9]) end
for prefix, count in string.gmatch(ARGV[10], '(%S+) (%d+)') do
  for place = 0, count - 1 do redis.call('HDEL', key, prefix .. string.format('%d', place)) end
end
for at = writes_from, #ARGV, 8 do
  local start, stop, width = tonumber(ARGV[at + 1]), tonumber(ARGV[at + 2]), tonumber(ARGV[at + 3])
  local per_row, data, used = tonumber(ARGV[at + 5]), ARGV[at + 7], 0
  local lengths = string.gmatch(ARGV[at + 6], '%d+')
  for place in string.gmatch(ARGV[at + 4], '%d+') do
    if appended > 0 then
      place = string.format('%d', (place + written % capacity * per_row) % (capacity * per_row))
    end
    local size = stop < 0 and tonumber(lengths()) or stop - start
    local name, cell = ARGV[at] .. place, string.sub(data, used + 1, used + size)
    used = used + size
    if stop >= 0 and size < width then
      local old = redis.call('HGET', key, name) or string.rep('\\0', width)
      cell = string.sub(old, 1, start) .. cell .. string.sub(old, stop + 1)
    end
    redis.call('HSET', key, name, cell)
  end
end
return {'ok', clock, last, written}
"""

_BEGIN = """
if ARGV[1] ~= '1' and redis.call('EXISTS', KEYS[2]) == 1 then return 'exists' end
redis.call('HSET', KEYS[1], 'token', ARGV[2], 'header', ARGV[3], 'clock', 0, 'written', 0)
redis.call('EXPIRE', KEYS[1], ARGV[4])
return 'ok'
"""

_PUBLISH = """
if redis.call('EXISTS', KEYS[1]) == 0 then return 'missing' end
if redis.call('EXISTS', KEYS[2]) == 1 then
  if ARGV[1] ~= '1' then return 'exists' end
  if redis.pcall('HEXISTS', KEYS[2], 'token') ~= 1 then return 'foreign' end
end
redis.call('RENAME', KEYS[1], KEYS[2])
redis.call('PERSIST', KEYS[2])
return 'ok'
"""

SCRIPTS: Final = {
    "read": _OPENING + _READ,
    "write": _OPENING + _WRITE,
    "begin": _BEGIN,
    "keep": "return redis.call('EXPIRE', KEYS[1], ARGV[1])",
    "publish": _PUBLISH,
    "delete": "return redis.call('UNLINK', KEYS[1])",
}
