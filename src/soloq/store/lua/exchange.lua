-- Settles finished attempts, then claims tasks. operations/exchange.py has the request and the reply (`Exchanged`).
-- With `waits`, the reply says since when each task was pending. `blocked` means the call first waited for a task.
-- With `confirms`, a call that is sent again leaves out the messages, which the worker already has.

local claim = require('lifecycle/claim')
local pending_head = require('lifecycle/pending_head')
local receipt = require('runtime/receipt')
local settle = require('lifecycle/settle')

local worker, wanted, lease_length, tokens, details = unpack(request, 1, 5)
local waits, blocked = details.waits, details.blocked
local NONE = {}

local function reply(claims, settled, lost, archived, paused, wants_result)
  local more = paused == 0 and not pending_head.is_empty() and 1 or 0
  -- This worker may have been the one that watched, or have sent that one to stand by.
  if claims.popped and (blocked or more == 0) then require('lifecycle/standby').call_up() end
  local now_ms, msgs, fence = math.floor(now), details.confirms and NONE or claims.msgs, claims.fence or now_us
  local has_details = lost[1] or archived[1] or claims.orphan_ids[1] or claims.names[1] ~= nil
    or claims.exclusive_token or claims.journals or waits or wants_result
  if not has_details then return { now_ms, more, paused, settled, claims.token, claims.ids, msgs, fence } end
  return {
    now_ms, more, paused, settled, claims.token, claims.ids, msgs, fence,
    lost, archived, claims.names, claims.waits, claims.orphan_ids, claims.exclusive_token or false,
    claims.limited or false, claims.journals or false, wants_result or false,
  }
end

-- A handler may keep its worker from reading the reply for as long as it runs.
local keep_receipt = wanted > 0 and 3600 * 1000

ignore_maxmemory()
return receipt.once(function()
  pending_head.begin_exchange()
  local lost, archived, settled, wants_result = settle.attempts(
    worker, tokens, details.outcomes or NONE, details.names or NONE, details.locks or NONE, not details.drops_values
  )
  -- Attempts that are not settled yet keep their slots.
  wanted = wanted - (#tokens - settled)
  local claims, paused = claim.new(wanted, lease_length, waits), call('EXISTS', Q .. 'paused')
  if wanted > 0 and paused == 0 then claim.take(worker, wanted, claims, details) end
  pending_head.end_exchange()
  local kept = { claims.token, claims.ids, settled, lost, archived, claims.fence or now_us, claims.exclusive_token }
  return reply(claims, settled, lost, archived, paused, wants_result), kept
end, function(kept)
  local token, ids, settled, lost, archived, fence, exclusive_token = unpack(kept)
  local claims = claim.new(#ids, lease_length, waits)
  claims.token, claims.fence, claims.exclusive_token = token, fence, exclusive_token
  claim.again(worker, ids, claims)
  return reply(claims, settled, lost, archived, call('EXISTS', Q .. 'paused'))
end, keep_receipt)
