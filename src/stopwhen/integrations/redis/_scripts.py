"""The Lua scripts of a budget, and the test for a primary that a button's scripts share. Each is safe to run twice."""

#: The errors of a server that is not the primary, or not ready. The address may lead to another one by now.
TRY_AGAIN = ("READONLY", "MASTERDOWN", "NOREPLICAS", "TRYAGAIN", "BUSY")
# A former primary would answer a read from stale keys. This write changes nothing, and a replica refuses it.
ON_THE_PRIMARY = """
local probe = redis.pcall('HDEL', KEYS[1], '')
if type(probe) == 'table' and string.find(probe.err, 'READONLY') then return probe end"""

#: The line that an account's first charge adds to the reply if `maxmemory-policy` may evict the totals.
EVICTS_ANY_KEY = "evicts"

# Add charges to the totals, each whole or not at all. A receipt keeps a retry within a day from charging twice.
# KEYS: spent, limits, then a receipt for each charge. ARGV: the period, then tokens and picodollars for each.
# The period is a length in ms, or the starts of several in a row, since Redis knows no time zones.
# Gives a line of totals, then a line for each charge that was refused. Amounts stay strings: Lua's numbers are floats.
# If the server's clock is in none of those periods, it gives only the time.
# The totals are 64-bit integers, so they hold up to $9 million, and Redis refuses a charge that would pass that.
# The totals never expire, since a Redis that is short of memory evicts such keys. They say when their period ends.
CHARGE = f"""
local limits = redis.call('HMGET', KEYS[2], 'max_total_token', 'max_usd')
local now, period, ends, over = 0, tonumber(ARGV[1]), 0, false
if period ~= 0 then
  local clock, began = redis.call('TIME'), nil
  now = clock[1] * 1000 + math.floor(clock[2] / 1000)
  if period then
    began = now - now % period
    ends = began + period
  else
    for start in string.gmatch(ARGV[1], '%d+') do
      ends = tonumber(start)
      if ends > now then break end
      began = ends
    end
    if not began or ends <= now then return string.format('%d', now) end
  end
  local stored, ttl = redis.call('HGET', KEYS[1], 'ends'), redis.call('PTTL', KEYS[1])
  if ttl >= 0 then
    -- Version 1 let the totals expire with their period, which they outlive by a moment.
    local has_ended = now - began + ttl < math.min((ends - began) / 2, 1000)
    stored = string.format('%d', has_ended and began or ends)
    if type(redis.pcall('HSET', KEYS[1], 'ends', stored)) == 'number' then redis.pcall('PERSIST', KEYS[1]) end
  end
  over = stored and tonumber(stored) <= now
  if over and #KEYS > 2 then
    redis.call('DEL', KEYS[1])
    over = false
  end
  ends = math.max(ends, tonumber(stored) or 0)
end

local refusal
local function did(...)
  local reply = redis.pcall(...)
  refusal = type(reply) == 'table' and reply.err
  return not refusal
end
local function take_back(field, amount)
  if amount ~= '0' then redis.call('HINCRBY', KEYS[1], field, '-' .. amount) end
end
-- Redis rolls nothing back.
local function charged(receipt, tokens, picousd)
  if not did('HINCRBY', KEYS[1], 'picousd', picousd) then return false end
  if did('HINCRBY', KEYS[1], 'tokens', tokens) then
    local is_dated = ends == 0 or did('HSET', KEYS[1], 'ends', string.format('%d', ends))
    if is_dated and did('SET', receipt, '1', 'EX', '86400') then return true end
    take_back('tokens', tokens)
  end
  take_back('picousd', picousd)
  return false
end

local refused = ''
if #KEYS > 2 and redis.call('EXISTS', KEYS[1]) == 0 then
  local memory = redis.pcall('INFO', 'memory')
  if type(memory) == 'string' and string.find(memory, 'maxmemory_policy:allkeys') then
    refused = string.char(10) .. '{EVICTS_ANY_KEY}'
  end
end
for i = 3, #KEYS do
  if redis.call('EXISTS', KEYS[i]) == 0 and not charged(KEYS[i], ARGV[2 * i - 4], ARGV[2 * i - 3]) then
    for code in string.gmatch('{" ".join(TRY_AGAIN)}', '%S+') do
      if string.find(refusal, code) then return redis.error_reply(refusal) end
    end
    refused = refused .. string.char(10) .. (i - 3) .. ' ' .. refusal
  end
end
local spent = over and {{}} or redis.call('HMGET', KEYS[1], 'tokens', 'picousd')
return string.format('%d %s %s %s %s', now, spent[1] or 0, spent[2] or 0, limits[1] or '-', limits[2] or '-') .. refused
"""
READ_THE_PRIMARY = ON_THE_PRIMARY + CHARGE
SET_LIMITS = "return redis.call('HSET', KEYS[1], unpack(ARGV))"
CLEAR = "return redis.call('DEL', KEYS[1])"

# Write charges, and then renew, release and grant holds, so that no hold ends before its call is in the totals.
# KEYS and ARGV: those of CHARGE, then the key of the holds, and the orders as JSON.
# The holds are a hash from id to "EXPIRES TOKENS PICOUSD OUTPUT", and carry over into a new period. The field
# "wait:TURN" is a waiting call's place. ENDED marks a released hold, which a late request must not bring back.
# Gives a line, then CHARGE's answer. The line says whether the releases were made, then each ask's output or "wait".
# `fit` is `Need.output_within`, `alone` is `Need.output_alone`, and the last loop is `Holds.reserve`.
HOLD = (
    f"""
local key, orders = KEYS[#KEYS], cjson.decode(ARGV[#ARGV])
local KEYS = {{unpack(KEYS, 1, #KEYS - 1)}}
local charged = (function() {CHARGE} end)()
if not string.find(charged, ' ') then return charged end
{ON_THE_PRIMARY}
"""
    + """
local spent_tokens, spent_usd, max_tokens, max_usd = string.match(charged, '^%S+ (%S+) (%S+) (%S+) (%S+)')
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local owed_tokens, owed_usd = tonumber(orders.owed[1]), tonumber(orders.owed[2])
for index, refusal in string.gmatch(charged, '\\n(%d+) ([^\\n]*)') do
  if not (string.find(refusal, 'overflow') or string.find(refusal, 'out of range')) then
    owed_tokens, owed_usd = owed_tokens + ARGV[2 * index + 2], owed_usd + ARGV[2 * index + 3]
  end
end
local owes = owed_tokens + owed_usd > 0

local ENDED, wrote = '0 0 0', false
local function put(id, amounts)
  redis.call('HSET', key, id, string.format('%d %s', now + orders.lease, amounts))
  wrote = true
end
local function amounts_of(id)
  return string.match(redis.call('HGET', key, id) or '', ' (.*)')
end
local function renew(id, amounts)
  if amounts_of(id) ~= ENDED then put(id, amounts) end
end

for _, hold in ipairs(orders.renew) do renew(hold[1], hold[2]) end
-- While a charge is refused, its hold stands in for it before other workers. This one counts the charge.
local released = {}
for _, hold in ipairs(orders.release) do
  local id, amounts, may_come_again = unpack(hold)
  released[id] = true
  if owes then renew(id, amounts)
  elseif may_come_again then put(id, ENDED)
  else redis.call('HDEL', key, id) end
end

-- Whole dollars apart from the rest, since a float cannot tell picodollars apart from $9,007 on.
local function split(digits)
  return tonumber(string.sub(digits, 1, -13)) or 0, tonumber(string.sub(digits, -12)) or 0
end
local function picousd_left(limit)
  local whole, fraction, exponent = string.match(limit, '^(%d+)%.?(%d*)[eE]?([-+]?%d*)$')
  if not whole or tonumber(limit) > 1e18 then return limit == '-' and math.huge or tonumber(limit) * 1e12 end
  local length = math.max(0, #whole + 12 + (tonumber(exponent) or 0))
  local dollars, rest = split(string.sub(whole .. fraction .. string.rep('0', math.min(length, 64)), 1, length))
  local spent_dollars, spent_rest = split(spent_usd)
  return (dollars - spent_dollars) * 1e12 + (rest - spent_rest)
end
local function fit(need, most, tokens, usd)
  if need.input_usd > usd then return 0 end
  local room = math.min(most, tokens - need.input)
  if need.usd_per_output > 0 then room = math.min(room, (usd - need.input_usd) / need.usd_per_output) end
  return room >= need.least and math.floor(room) or 0
end
local function alone(need, tokens, usd)
  local left = fit(need, 1e12, tokens, usd)
  local share = math.max(orders.share[1], math.floor(left / orders.share[2]))
  return math.min(left, need.most, need.takes_a_share and share or left)
end
local function amounts_for(need, output)
  return need.input + output, math.ceil(need.input_usd + need.usd_per_output * output)
end

local answers = {owes and 'kept' or 'released'}
if #orders.ask > 0 then
  if max_tokens == '-' then max_tokens = orders.limits[1] end
  if max_usd == '-' then max_usd = orders.limits[2] end
  local tokens = (max_tokens == '-' and math.huge or tonumber(max_tokens)) - spent_tokens - owed_tokens
  local usd = picousd_left(max_usd) - owed_usd
  local held_tokens, held_usd, waiting, holds = 0, 0, {}, redis.call('HGETALL', key)
  for i = 1, #holds, 2 do
    local expires, its_tokens, its_usd = string.match(holds[i + 1], '^(%d+) (%d+) (%d+)')
    if tonumber(expires) <= now then
      redis.call('HDEL', key, holds[i])
    elseif string.sub(holds[i], 1, 5) == 'wait:' then
      waiting[holds[i]] = {its_tokens, its_usd}
    elseif not released[holds[i]] then
      held_tokens, held_usd = held_tokens + its_tokens, held_usd + its_usd
    end
  end
  for _, need in ipairs(orders.ask) do
    local amounts, answer = amounts_of(need.id), 'wait'
    local place, free_tokens, free_usd = 'wait:' .. need.turn, tokens - held_tokens, usd - held_usd
    if waiting[place] then redis.call('HDEL', key, place) end
    waiting[place] = nil
    for other, wants in pairs(need.is_patient and waiting or {}) do
      if other < place then free_tokens, free_usd = free_tokens - wants[1], free_usd - wants[2] end
    end
    local wanted = alone(need, tokens, usd)
    local output = fit(need, wanted, free_tokens, free_usd)
    if amounts then
      put(need.id, amounts)
      answer = string.match(amounts, '^%d+ %d+ (%d+)')
    elseif need.is_patient and output < wanted then
      waiting[place], wrote = {amounts_for(need, wanted)}, true
      redis.call('HSET', key, place, string.format('%d %.0f %.0f 0', now + orders.place, unpack(waiting[place])))
    else
      answer = string.format('%.0f', output)
      if output > 0 then
        local its_tokens, its_usd = amounts_for(need, output)
        put(need.id, string.format('%.0f %.0f %s', its_tokens, its_usd, answer))
        held_tokens, held_usd = held_tokens + its_tokens, held_usd + its_usd
      end
    end
    answers[#answers + 1] = answer
  end
end
if wrote and redis.call('PTTL', key) < orders.lease then redis.call('PEXPIRE', key, orders.lease) end
return table.concat(answers, ' ') .. '\\n' .. charged
"""
)
