-- Receipts make a call safe to send again.

-- Runs `act` once however often the call is sent. A sender numbers its calls, and its receipt keeps the
-- last reply. If `act` returns a second value, that is kept instead, and `replay` makes a reply of it.
-- The receipt lasts as long as the sender may retry, or `min_keep` if that is longer.
local function once(act, replay, min_keep)
  local receipt = Q .. 'receipt:' .. sender_id
  local keep = min_keep and min_keep > receipt_ms and min_keep or receipt_ms
  local stored = call('GET', receipt)
  if stored then
    local last, kept = cmsgpack.unpack(stored)
    if last > call_number then
      return redis.error_reply('STALE this sender has made a later call')
    elseif last == call_number then
      -- A write, so that a WAIT after this call covers the first one too.
      call('PEXPIRE', receipt, keep)
      return replay and replay(kept) or kept
    end
  end
  -- A copy that the network held up could arrive after the receipt has gone. So a request is good only for a
  -- third of a receipt's life, either side of `sent_at`, which is the sender's idea of Redis's clock. A sender
  -- that is still waiting learns the real time from this error, and sends the request again.
  local real_now = now - clock_offset_us / 1000
  if math.abs(real_now - sent_at) > receipt_ms / 3 then
    return redis.error_reply('EXPIRED ' .. int_string(real_now))
  end
  if KEYS[2] then
    -- A leap of the clock since the first copy may have ended its receipt, even if the clock has come back.
    local from, to = unpack(call('HMGET', Q .. 'clock', 'leapt_from', 'leapt_to'))
    if from and math.abs(from - sent_at) < receipt_ms / 2 and to - sent_at > receipt_ms * 2 / 3 then
      return redis.error_reply('EXPIRED ' .. to)
    end
  end
  local reply, kept = act()
  -- A call that fails in its last writes must leave no receipt.
  commit()
  call('SET', receipt, cmsgpack.pack(call_number, kept or reply), 'PX', keep)
  return reply
end

return { once = once }
