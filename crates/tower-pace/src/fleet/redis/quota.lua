-- Meters, from which leases are taken all or nothing, and the record of refusals. Every rate and
-- size comes with the ask. The messages are in rate_limit/shared/messages.rs.

local GRAINS = 128 -- entries in the log of one window
local ROUNDS = 10 -- rounds of refusals that are kept
local ACTIVE = 2 -- seconds for which a member is counted
local REST = 1 -- seconds without a lease that end a run
local MEMORY = 3600 -- seconds for which what was learned outlives its last use

local function open(key)
  local book = read(key) or { meters = {}, members = {}, admitted = 0, expires = 0 }
  book.members[ask.member] = now
  local members = 0
  for member, seen in pairs(book.members) do
    if now - seen > ACTIVE then book.members[member] = nil else members = members + 1 end
  end
  book.expires = math.max(book.expires, now + ACTIVE)
  return book, members
end

local model, members = open(KEYS[1])
local account, account_members = model, members
if ask.covers_account then account, account_members = open(KEYS[2]) end
local books = ask.covers_account and { model, account } or { model }
model.rounds, model.refusals = model.rounds or {}, model.refusals or 0
model.paced, model.idle = model.paced or 0, model.idle or 0

-- Bring each meter up to now.
local meters = {}
for i, limit in ipairs(ask.limits) do
  local book = limit.is_learned and model or account
  local meter = book.meters[limit.name]
  local rested = ask.quiet and math.min(ask.quiet * limit.rate, limit.burst) or limit.burst
  if not meter then
    meter = { level = limit.is_learned and 0 or rested, at = now, log = {}, claims = {} }
  end
  local level = meter.level + limit.rate * math.max(now - meter.at, 0)
  limit.was_full = level >= limit.burst
  if limit.is_learned and limit.was_full then
    model.idle = model.idle + math.min((level - limit.burst) / limit.rate, now - meter.at)
  end
  meter.level, meter.at = math.min(level, ask.was_alone and rested or limit.burst), now
  while meter.log[1] and meter.log[1][2] + (limit.window or 0) <= now do
    table.remove(meter.log, 1)
  end
  book.meters[limit.name], meters[i] = meter, meter
  limit.book = book
end

local function amount(limit, of)
  return limit.is_tokens and of.tokens or of.requests
end

-- Take back what earlier leases did not use, and charge what they used beyond their size.
for _, refund in ipairs(ask.refunds) do
  for i, limit in ipairs(ask.limits) do
    local meter, change = meters[i], amount(limit, refund)
    meter.level = math.min(meter.level + change, limit.burst)
    for _, entry in ipairs(meter.log) do
      if refund.stamp >= entry[1] and refund.stamp <= entry[4] then
        entry[3] = math.max(entry[3] - change, 0)
      end
    end
  end
  for _, book in ipairs(books) do book.admitted = book.admitted - refund.unadmitted end
  model.paced = model.paced - (refund.was_paced and refund.requests or 0)
  for _, round in ipairs(model.rounds) do
    if refund.stamp <= round.stamp then round.admitted = round.admitted - refund.unadmitted end
  end
end

-- A stamp names a lease. It is in whole milliseconds, which survive the trip through JSON.
local stamp = math.floor(now * 1000)

-- Refusals are one round if they were leased before it began, or nothing was admitted between.
if ask.refusal then
  local rounds = model.rounds
  local last = rounds[#rounds]
  if not last or ask.refusal.stamp > last.opened then
    last = { opened = stamp, began = now }
    table.insert(rounds, last)
  end
  last.stamp, last.ended, last.wait = stamp, now, ask.refusal.wait
  last.took = math.max(now - ask.refusal.stamp / 1000, 0)
  last.admitted, last.paced, last.idle = model.admitted, model.paced, model.idle
  for i = #rounds, 2, -1 do
    if rounds[i].admitted <= rounds[i - 1].admitted then
      local before = table.remove(rounds, i - 1)
      rounds[i - 1].began = before.began
    end
  end
  if #rounds > ROUNDS then table.remove(rounds, 1) end
  model.refusals = model.refusals + 1
  if model.meters.learned then model.meters.learned.level = 0 end
end
if ask.reported then model.reported = ask.reported end

-- The seconds until `needed` fits, after `ahead` has gone to those who have waited longer.
local function wait_for(meter, limit, ahead, needed)
  local wait = (ahead + math.min(needed, limit.burst) - meter.level - 1e-9) / limit.rate
  if limit.window then
    local excess = ahead + math.min(needed, limit.count) - limit.count
    for _, entry in ipairs(meter.log) do excess = excess + entry[3] end
    for _, entry in ipairs(meter.log) do
      if excess <= 1e-6 then break end
      excess, wait = excess - entry[3], math.max(wait, entry[2] + limit.window - now)
    end
    if excess > 1e-6 then wait = math.max(wait, limit.window) end
  end
  return wait
end

local reply = {}
local want = ask.want
-- A member that has not heard of the latest refusal asks at a rate that is out of date.
if want and (not ask.refusals or ask.refusals == model.refusals) then
  local since = now - want.waited
  for _, meter in ipairs(meters) do
    since = math.min(since, (meter.claims[ask.member] or {})[1] or since)
  end
  for i, limit in ipairs(ask.limits) do
    local meter, ahead = meters[i], 0
    meter.claims[ask.member] = nil
    for member, claim in pairs(meter.claims) do
      if claim[3] <= now then
        meter.claims[member] = nil
      elseif claim[1] < since then
        ahead = ahead + claim[2]
      end
    end
    local wait = wait_for(meter, limit, ahead, amount(limit, want))
    if wait > 0 then
      if not reply.denial or wait > reply.denial.wait then
        reply.denial = { wait = wait, limit = i - 1 }
      end
      limit.is_short = true
    end
  end

  for i, limit in ipairs(ask.limits) do
    local meter, taken = meters[i], amount(limit, want)
    if not reply.denial then
      meter.level = meter.level - taken
      if limit.is_learned and not limit.was_full then
        model.paced, reply.was_paced = model.paced + taken, true
      end
      -- An entry is its first stamp, when its last lease ends, its amount and its last stamp.
      local entry = meter.log[#meter.log]
      if entry and (stamp - entry[1]) * GRAINS <= 1000 * (limit.window or 0) then
        entry[2], entry[3], entry[4] = now + want.term, entry[3] + taken, stamp
      elseif limit.window then
        table.insert(meter.log, { stamp, now + want.term, taken, stamp })
      end
    elseif limit.is_short then
      -- A claim is since when its member has waited, its amount, and when it lapses.
      meter.claims[ask.member] = { since, taken, now + math.min(reply.denial.wait, want.look) + want.grace }
    end
  end
  if not reply.denial then
    if not model.rounds[1] and now - (model.leased or 0) > REST then
      model.run = { began = now, admitted = model.admitted }
    end
    model.leased = now
    for _, book in ipairs(books) do book.admitted = book.admitted + want.requests end
    reply.stamp = stamp
  end
end

for i, limit in ipairs(ask.limits) do
  local refilled = math.max((limit.burst - meters[i].level) / limit.rate, limit.window or 0)
  limit.book.expires = math.max(limit.book.expires, now + math.min(refilled, 4e8) + ACTIVE)
end
if model.rounds[1] or model.reported then model.expires = math.max(model.expires, now + MEMORY) end
for i, book in ipairs(books) do write(KEYS[i], book, book.expires) end

reply.model = { members = members, admitted = model.admitted }
reply.account = { members = account_members, admitted = account.admitted }
reply.refusals, reply.paced, reply.reported = model.refusals, model.paced, model.reported
reply.rounds, reply.run = model.rounds[1] and model.rounds, model.run
return cjson.encode(reply)
