"""The regular expressions with which verifier.py finds the final answer in English text, each with an example."""

import re

# ---- What marks an answer

MARKER = re.compile(
    r"""
      (?P<box>    \\(?:boxed|fbox|framebox)(?![a-z]) )                           # \boxed{42}
    | (?P<tag>    <answer> )                                                     # <answer>42</answer>
    | (?P<json>   ["'](?:final[ _]?)?answer["'][ ]?: )                           # "answer": 42
    | (?P<hashes> (?<!\#)\#{4} (?=                                               # GSM8K's marker, but no heading:
                      [ \t]{0,3}[-+$\\(]{0,2}\.?\d(?!\d?[.)][ ]+\D)              #   a number that is no "1. Pens",
                      (?: [^\n A-Za-z:)]*+[ ]*+(?<!\d\))$ | [^\n]*+\D*+\Z )      #   alone or with no working after it;
                    | [^\n]{1,40}\s{0,9}\Z ) )                                   #   or any short last line
    | (?P<phrase> \b(?:answer(?:[ ]to[ ]th\w+[ ]\w+)? | (?:correct|right)[ ](?:option|choice))
                  (?: [ ]is\b[* ]{0,3}:? | [* ]{0,3}[:=] | \*{0,2}(?=\n) )       # The answer is 42; **Answer:** 42
                | (?-i:^A:)(?=[^\n]*\Z) )                                        # A: 42, on the last line
    """,
    re.I | re.M | re.X,
)
# What each marker holds, in the text that follows it. A box with braces is read by counting them.
CONTENT = {
    "box": r" ([^\s${]+)",  # \boxed 42
    "tag": r"(?s)(.*?)</answer>",
    # "42", '42', [4, 2] or 42
    "json": r"""\s*(?:"((?:[^"\\]|\\.)*)"|'([^']*)'|(\[[^"{}]*\]|[^\s"\[{][^\n"}]*)(?=\s*["}]))""",
    "hashes": r"([^\n]*)",
}
# A marker with nothing in it, which only echoes the prompt: \boxed{}, \boxed{\dots}, \boxed{\phantom{2}}
EMPTY = re.compile(r"(\\(text\w*+|q?quad|.?dots|[ ,;])|[\s{}.])*+|.*\\phantom.*", re.S)
# A remark in the place of an answer: "(the answer is) reasonable"
REMARK = re.compile(r"(?!yes|no|true|false)[a-z ]{3,}", re.I)

# ---- Where the text to be graded starts and ends

# The markers around reasoning: "<think>" for most models, then Mistral's, Gemma 4's and gpt-oss's.
REASONING_STARTS = re.compile(r"<think>|\[THINK\]|<\|channel\|?>")
REASONING_ENDS = re.compile(r"</think>|\[/THINK\]|<channel\|>|<\|channel\|> ?final ?<\|message\|>")
# A base model goes on to a question of its own: "\n**Question 2:**", or "42.Human:" on the same line.
NEW_QUESTION = re.compile(
    r"\n[#* \[]{0,6}(?i:Question|Problem|Q|Exercise|Human|User)(?: ?\d{1,3})?\*{0,2}[:\]]|(?:Human|User|USER):"
    r"|(?<=[\d$})]\.) ?(?:Question|Problem|Q):"
)
# An opening that answers nothing yet: "Sure! Let's solve it."
OPENING = re.compile(
    r"\W*(sure|ok(ay)?|alright|certainly|of course|let|here|to \w+|we|I('| wi)ll)\b[^\d\\]{0,200}", re.I
)
# A closing pleasantry: "I hope this helps"
SIGN_OFF = re.compile(r"\W*((I )?hope|(please )?(let me know|feel free)|happy|good luck|thank)\D*", re.I)
# A tick or another approving mark, which says nothing about the answer: "42 ✅". A cross is not among them.
DECORATION = re.compile(r" ?(?:[✅✔✓☑🗸🎉🎯👍👉✨⭐😊🙂∎■]\ufe0f?|\$\\checkmark\$|\\checkmark)")
# A full stop, but none in "3.5", "..." or "p.m."; an exclamation mark after a word; a line break
SENTENCE_END = re.compile(r"(?<![ap]\.m)(?<!\.)\.(?=\s|$)|(?<=[a-z])!|[\n。]")

# ---- What may stand beside a value. After any other word, the text may only be talking about the value.

_VERBS = "equal get give yield make need take pay cost earn save spend use buy sell own find obtain leave receive"
_VERBS += " weigh measure contain hold travel walk run read eat win score remain become total require produce"
# A verb with which a completion states its answer, such as "is", "costs" or "simplifies to"
STATES = r"\b(?:is|are|was|were|be|has|have|had|got|made|took|paid|spent|bought|sold|ate|won|found|left|ran|it's"
STATES += rf"|(?:{_VERBS.replace(' ', '|')})(?:s|d|ed)?|total of|(?:equal|equivalent|simplifies|evaluates) to)\b"
# Words between that verb and the value: "(is) therefore exactly (42)"
SOFTENERS = r"(?: (?:about|approximately|exactly|just|only|simply|indeed|also|still|now|then|thus|therefore|us))*"
# Text that introduces a boxed answer, such as "x =", "the ticket costs" or "a radius of"
LEADS_TO_BOX = re.compile(
    rf"(\A|[\n.?=:,;≈→⇒]|\\(approx|simeq|implies|[rR]ightarrow|Longrightarrow|to|equiv|therefore|in)|{STATES}{SOFTENERS}"
    r"|\b(so|thus|hence|therefore|and|or|of|in|at|to|by|as|for|on|with|after|namely|answer|option|choice|result"
    r"|the|an?|degree|radius|point|interval|vector|matrix|equation|\w+ing|[a-z]{3,}(?<!minus)s)"
    r"|\b(has|have|with|of) (?!half|twice|minus)[a-z]+( (length|area))?"  # "has area"
    r"|\b(find|see|get|know|have|follows|means|shows|conclude) that"
    r"|\b(so|thus|hence|therefore)\b[^.\n]*[a-z]{2})\Z",  # any word, in a sentence that concludes
    re.I,
)
# Markup between those words and the box: "**$", "\[ \displaystyle"
OPENERS = r"(?:[ \t$*&`(]|\\[$(\[,; ]|\\(?:q?quad|displaystyle|text\w*\{|mathbf\{|begin\{[a-z*]+\})|\}|<answer>)*\Z"
# What may follow a box, besides a plain word: the end, punctuation, "%", "(see above)", "\pmod 7", "m", "a year"
MAY_FOLLOW_A_BOX = re.compile(
    r"\Z|[.,;:%°≈\"。、।؟،<]|\((?![\d+-])|\\end|\\[pb]?mod|[mgsNJWVKL]\b|[a-z]-[a-z]{2}|a (year|month|week|day)"
)
# The text around a box that holds only one of several answers, or only part of a quantity. \0 stands for the box.
BOX_IS_A_PART = re.compile(
    r"""
      (?:\d|\b[A-J]|\d[ ](?:hours?|minutes?|feet|foot|pounds?|dollars?|years?)) \$?,?[ ]and[ $\\(]*\0  # 5 and [7]
    | \b([a-z])[ ]?=[^=\n{}]{1,20}[ ](?:and|or)[ $\\(]*\1[ ]?=[ $]*\0                # x = -3 and x = [3]
    | \b([a-z])[ ]?=[ $]*\0[ $\\),]*(?:and|or)[ $\\(]*\2[ ]?=[ ]?-?\d                # x = [4] and x = 9
    | \0[ $\\)]*(?:[a-z]+[ ])?and[ ](?:a[ ](?:half|quarter|third)|\d+[ ](?:minute|second|inch|ounce|cent|month))
    | \0\$?[ ]?:[ ]?\d+\b(?![ ]?[-+*/=a-z\\]) | \d[ ]?:\0                            # [2]:5
    """,
    re.X,
)
# A place or a time after the value: "(42 apples) in the basket"
PLACE = re.compile(r",? (?:in|at|on|for|to|from|after|during|with|by|now|today|this|that)\b[A-Za-z ,'’]*\Z")

# ---- What takes an answer back

# Between two answers, this makes the second replace the first: "Wait, I miscounted."
CORRECTION = re.compile(r"\b(wait|actually|correct(ion|ed)|mistake|oops|sorry|re-?check\w*|final answer)\b", re.I)
# After the last answer: "Hmm, no. It must be 43."
SECOND_THOUGHTS = re.compile(
    r"\b(wait|actually|correct(ion|ed)|mistaken?|oops|sorry|hmm+|scratch that|second thought|I mean|kidding"
    r"|(it|that|this|answer) (should|must) (be|have been)|no(?=[,.!]))\b",
    re.I,
)
DOUBT = r"maybe|perhaps|possibly|probably|either|guess|(?:might|may|could)(?: also)? be"
# Before a value that is not offered as the answer: "One might get", "we can rule out", "a multiple of"
DISOWNED = re.compile(
    r"\b((common|typical|frequent|an) error|mistake\w*|\w*wrongly|incorrectly|naive\w*|tempt\w+|trap|instead of"
    r"|(might|may|could) (get|think|say|answer|expect)|(exclud|reject|eliminat|discard|ignor)\w+|rul\w+ out)\b[^,:;]*\Z"
    r"|\b(except|than|above|below|under|over|exceeds?|divides|(multiple|factor|divisor|half) of)[ $\\(]*\Z",
    re.I,
)
# Before a marker: "I don't think the (answer is 42)", "41 or (\boxed{42})"
DOUBT_BEFORE = re.compile(
    rf"(\b({DOUBT}|or|not|cannot|never|wrong|incorrect|suppose|assume)|n't|\\neq?|≠)"
    r"( (be|equal|to|think|sure|say|true|that|if|it|it's|is|the|final|correct|answer|my))*[ :*$\\(\[]*\Z",
    re.I,
)
# After an answer: "(42)?", "(42) or 43", "(42). But that is wrong"
DOUBT_AFTER = re.compile(
    r"[\s*$\\)\].,(]*(\?|(or|maybe|perhaps)\b|is(n't| not| wrong| incorrect))"
    r"|.{0,40}\b(that|this|which|it)( answer)?( is|'s| was) (wrong|incorrect|not (right|correct))"
    r"|.{0,40}(not sure|(might|may|could) also be\W+\d)",
    re.I | re.S,
)
# A word that makes a sentence more than the statement of one value: "It is at least 42", "Step 42", "half of 42"
NOT_A_PLAIN_CLAIM = re.compile(
    rf"\b({DOUBT}|or|not|no|but|cannot|never|than|least|most|between|over|under|if|let|step|first|next|suppose"
    r"|assume|wrong|incorrect|error|mistake|minus|negative|half|twice|root|power|base|squared?|cubed?)\b|n't|\?",
    re.I,
)
# All the text between two answers that are alternatives: ", or perhaps "
OR = re.compile(r"\W*or\b\D*")
# A last sentence that draws a conclusion: ". So she has 43."
CONCLUDES = re.compile(r"(?:[.!]\s|\n)\W*(?:so|therefore|thus|hence)\b([^\n]*)\Z", re.I)
# A last sentence that objects, and ends in a value: "However, with the fee it is 46."
OBJECTS = re.compile(r"(?:\b(?:However|But)\b|\bdoes(?: not|n't) match\b)([^\n]*\d(?: [a-z]+)?)\W*\Z")
# Working that only tests the answer: "Check: 42 - 30 = 12"
CHECK = re.compile(r"\b(check|verif)\w*", re.I)

# ---- Small parts

# The letter of an option: "B", "(b)", "option b"; but not "I", nor the "s" of "it's"
OPTION_LETTER = re.compile(r"(?<![\w'’\\])(?:([A-HJ])|(?:(?<=\()|(?<=option |choice ))([a-j]))(?![\w'’])")
# The start of an item in a list: "B) ", "2. ", "- ", or a line that holds only a number
LIST_ITEM = re.compile(r"(?m)^[ *]*(?:\(?(?:[A-Ja-j]|\d\d?)[).:] |[-•] |[$\d./]+ *$)")
NUMBER = re.compile(r"\d[\d,]*(?:\.\d+)?")  # 1,000.5
# A number with no digits: "XIV", "fourteen", "a dozen", "\frac", "四十"
SPELLED_NUMBER = re.compile(
    r"\b([IVXLC]{2,}|[VXL]|(?i:zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w{3,5}teen"
    r"|(twen|thir|for|fif|six|seven|eigh|nine)ty|hundred|thousand|million|dozen|half|[dt]?frac))\b|[零一二两三四五六七八九十百千万]"
)
ANY_NUMBER = re.compile(r"\d+(?:[.,/]\d+)*%?")  # "7", "1,000", "3/4", "50%"
GROUPED_NUMBER = re.compile(r"\d+(?:(?:\{,\}|,\\!|\\,|[ \xa0\u202f'’_.])\d{3})+")  # "7{,}400", "7 400", "7.400"
