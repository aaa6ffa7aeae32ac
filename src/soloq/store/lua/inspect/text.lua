-- Finds text in any letter case, as `stored_spellings` in inspection/filters.py prepares it. Secrets never match.

local budget = require('inspect/budget')

-- See model/secrets.py.
local SECRET_MARK = '\r\t\r \t\t'
local WHOLE, WORD, WORDS_APART, PART = 1, 2, 3, 4

local function searchable(text, spellings)
  budget.spend_on_bytes(#text * #spellings)
  text = string.lower(text)
  if not string.find(text, SECRET_MARK, 1, true) then return text end
  return (string.gsub(text, SECRET_MARK .. '[^\r]*', ''))
end

local function contains(text, spellings)
  text = searchable(text, spellings)
  for _, spelling in ipairs(spellings) do
    if string.find(text, spelling, 1, true) then return true end
  end
  return false
end

-- Whether the characters at `at` and after it belong to one word.
local function is_inside_word(text, at)
  return at > 0 and string.find(text, '^%w%w', at)
end

-- WHOLE if the text is a spelling, WORD if it has one as a word of its own, PART if only inside a word, or nil.
local function closeness(text, spellings)
  text = searchable(text, spellings)
  local best
  for _, spelling in ipairs(spellings) do
    if text == spelling then return WHOLE end
    local first, last = string.find(text, spelling, 1, true)
    for _ = 1, 100 do
      if not first or best == WORD then break end
      best = (is_inside_word(text, first - 1) or is_inside_word(text, last)) and PART or WORD
      first, last = string.find(text, spelling, last + 1, true)
    end
  end
  return best
end

-- Whether each of `words` stands as a word of its own. `closeness_of` takes the spellings of one.
local function has_words(words, closeness_of)
  for _, spellings in ipairs(words or {}) do
    if (closeness_of(spellings) or PART) > WORD then return false end
  end
  return words ~= nil
end

return { WHOLE = WHOLE, WORDS_APART = WORDS_APART, contains = contains, closeness = closeness, has_words = has_words }
