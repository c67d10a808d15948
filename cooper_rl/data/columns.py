"""From one record to its question, reference and other roles. Where two readings fit, the load stops and names them."""

import re
from dataclasses import dataclass, field
from typing import Any

import verifier
from cooper_rl.data import multiple_choice as choices
from cooper_rl.data.cells import (
    Record,
    as_passage,
    as_text,
    checked,
    is_blank,
    is_chat,
    one_answer,
    tidy,
    turns,
    with_chat_unpacked,
)
from cooper_rl.data.files import COLUMNS, Cells, NoColumn, Wanted, matching, plain

LABELS = dict.fromkeys(["1", "1.0", "true", "yes", "correct"], True)
LABELS |= dict.fromkeys(["0", "0.0", "false", "no", "wrong", "incorrect"], False)
ANSWER_IS = *choices.WAYS, "none", "all", "first"
# LaTeX typed into JSON with one backslash: \frac has become a form feed and "rac".
LOST_BACKSLASH = re.compile(
    r"\f(?=rac|orall|box)|\x08(?=[a-z])|\r(?=ight|ho\b|angle|floor|ceil)|\n(?=abla|otin\b)"
    r"|((?<=[\w})])|(?<=[\w})] ))\n(?=eq[ \d\\][^:=\n$]*([\n$]|\Z))"  # "x \neq 0", but no line that starts "eq 1:"
    r"|\t(?=imes|ext[a-z]*\{|heta|frac|riangle|ilde|au\b|an ?[\\(^{\d]|an [a-z]\b|o ?[\\\d])"
)
ESCAPES = {"\f": r"\f", "\b": r"\b", "\r": r"\r", "\n": r"\n", "\t": r"\t"}
_PLACEHOLDERS = "proof", "notfound"  # what NuminaMath has where there is no answer
_RIVALS = {"question": ["prompt", "query"], "reference": ["reference"]}  # over which no other column wins in silence
_NAMED = re.compile(r"\{([^{}]+)\}")  # a column in a question's template
_PASSAGE = re.compile(  # a column that is part of the question
    r"(instruction|input|context|passage|paragraph|story|article|background|document|scenario|premise|table|body|text)"
    r"s?(_text|_?\d+)?|(pre|post)_text"
)


class Missing(ValueError):
    """A row has no value where one is needed."""


@dataclass
class Layout:
    """How one source is read."""

    wanted: Wanted
    template: str  # of the question, if --columns builds it
    answer_is: str  # how a reference names an option, once that is known
    listed_are: str  # "all" or "first", for a list of different references
    maths: bool
    seen: dict[str, bool] = field(default_factory=dict)  # each column that holds anything, and whether it was used
    repairs: int = 0

    @classmethod
    def of(cls, roles: list[str], columns: str, maths: bool) -> "Layout":
        named = pairs(columns)
        wanted = {role: [[plain(named[role])]] if role in named else [*map(str.split, COLUMNS[role])] for role in roles}
        if "reference" not in named and "completion" not in roles:
            wanted["reference"].append(["output"])
        parts = _NAMED.findall(named.get("question", ""))
        wanted |= {f"question {i}" if i else "question": [[plain(part)]] for i, part in enumerate(parts)}
        way = named.get("answer_is", "")
        ways = ("", way) if way in ("all", "first") else (way, "")
        return cls(wanted, named["question"] if parts else "", *ways, maths)

    def rows_in(self, record: Any) -> list[Record]:
        """One record may be several rows: whole columns as lists, or several completions of one question."""
        if is_chat(record) and "ground_truth" in record[-1]:  # Open-Reasoner-Zero
            record = {"prompt": record[:-1], "ground_truth": record[-1]["ground_truth"]}
        if not isinstance(record, dict):
            raise ValueError("expected an object with named fields")
        record = type(record)({name: with_chat_unpacked(value) for name, value in record.items()})
        names = self.names(record)
        listed = {role for role, name in names.items() if isinstance(record[name], list) and not is_chat(record[name])}
        if "question" in listed and not self.template:
            spread = [*names.values(), *self.passages(record, names), *choices.columns_of(record, [*names.values()])]
        elif "completion" in listed:
            spread = [names[role] for role in ("completion", "label") if role in names]
        else:
            return [record]
        if not all(isinstance(record[name], list) and len(record[name]) == len(record[spread[0]]) for name in spread):
            raise ValueError(f"this record holds several rows, so {' and '.join(spread)} must be lists of one length")
        return [record | {name: record[name][i] for name in spread} for i in range(len(record[spread[0]]))]

    def names(self, record: Record) -> dict[str, str]:
        """The column of each role."""
        names = {}
        for role, tiers in self.wanted.items():
            found = matching(list(record), tiers)
            if not found:
                what = role if len(tiers) > 1 else f"column {tiers[0][0]}"
                raise NoColumn(f"no {what} among {list(record)}; name yours with --columns {role.split()[0]}=NAME")
            rivals = matching(list(record), [_RIVALS.get(role, [])]) if len(tiers) > 1 else []
            found += [name for name in rivals if name not in found and not is_blank(record[name])]
            first, last = record[found[0]], record[found[-1]]
            if role == "question" and is_chat(last) and str(first) in as_text(last):
                found = found[-1:]  # verl's prompt is the question with its instruction
            compared = _final_answer if role == "reference" else str
            if len(found) > 1 and len({compared(record[name]) for name in found}) > 1:
                raise ValueError(f"{' and '.join(found)} could each be the {role}; name one with --columns {role}=NAME")
            names[role] = found[0]
        return names

    def passages(self, record: Record, names: dict[str, str]) -> list[str]:
        others = [name for name in record if name not in names.values() and not is_blank(record[name])]
        return [] if self.template else [name for name in others if _PASSAGE.fullmatch(plain(name))]

    def learn_from(self, rows: list[Record]) -> None:
        """Settle what only many rows can show: whether a body is a story, and how references name options."""
        with_options, solved = [], dict[str, int]()
        for row in rows:
            names = self.names(row)
            if is_blank(row[names["reference"]]):
                continue
            for name in matching(self.passages(row, names), [["body", "text"]]):
                follows = list(row).index(name) > list(row).index(names["question"])
                last_number = re.findall(r"\d+(?:\.\d+)?", as_passage(row[name]))[-1:]
                answers = [*last_number, verifier.reference_answer(as_passage(row[name]))]
                solved[name] = solved.get(name, 0) + (follows or self.reference(row, names) in answers)
            if not self.answer_is and (columns := choices.columns_of(row, list(names.values()))):
                with_options.append((columns, self.reference(row, names), choices.options_of(row, columns)))
        for name in (name for name, count in solved.items() if 2 * count > len(rows)):
            alone = f"{{{names['question']}}}"
            advice = f"--columns 'question={{{name}}} {alone}' or --columns 'question={alone}'"
            raise ValueError(f"{name} could be part of the question, or its solution. Add {advice}")
        self.answer_is = choices.way_of(with_options) if with_options else self.answer_is

    def values(self, record: Record) -> Record:
        names = self.names(record)
        for name, value in record.items():
            if not is_blank(value):
                self.seen.setdefault(name, False)
        values = {"question": self.question(record, names), "reference": self.reference(record, names)}
        for role, text in values.items():
            if not text:
                raise Missing(f"the {role} is {'empty' if record[names[role]] == '' else 'missing'}")
        if re.fullmatch(r"(?i)(grand |sub)?totals?:?", as_passage(record[names["question"]]).strip()):
            raise Missing("a spreadsheet's total is no question")
        columns = choices.columns_of(record, list(names.values())) if self.answer_is in choices.WAYS else []
        if columns:
            options = choices.options_of(record, columns)
            shown = zip(choices.letters(options), options.values(), strict=True)
            values["question"] += "".join(f"\n{letter}) {text}" for letter, text in shown)
            if not (letter := choices.readings(values["reference"], options).get(self.answer_is)):
                cause = f"is no option's {self.answer_is}, and a file is read in one way"
                raise ValueError(f"the reference {values['reference'][:60]!r} {cause}")
            values["reference"] = letter
        elif self.maths and values["reference"] in _PLACEHOLDERS:
            raise Missing(f"the reference is the placeholder {values['reference']!r}")
        elif self.maths:
            values["reference"] = verifier.reference_answer(values["reference"])
        extra = matching(list(record), [["system", "system_prompt"]])
        systems = [record[name] for name in extra]
        if is_chat(record[names["question"]]):
            systems += [content for role, content in turns(record[names["question"]]) if role == "system"]
        system = checked("\n\n".join(as_text(text) for text in systems if not is_blank(text)), "system turn")
        self.seen |= dict.fromkeys([*names.values(), *self.passages(record, names), *columns, *extra], True)
        return values | {"system": system} | (self.of_completion(record, names) if "completion" in names else {})

    def question(self, record: Record, names: dict[str, str]) -> str:
        def text(name: str) -> str:
            return self.text(record, as_passage(record[name]), "question")

        if self.template:
            built = _NAMED.sub(lambda part: text(matching(list(record), [[plain(part[1])]])[0]), self.template)
            return built.strip() if built != _NAMED.sub("", self.template) else ""
        question, before, after = text(names["question"]), "", ""
        for name in sorted(self.passages(record, names), key=lambda name: plain(name) != "instruction"):
            part = text(name)
            if part == question or (len(part) > 20 and part in question):
                continue
            if plain(name) == "body":  # SVAMP's runs on into its question
                before += f"{part}{'' if part[-1:] in '.,?!' else '.'} "
            elif plain(name) == "input":
                after += f"\n\n{part}"
            else:
                before += f"{part}\n\n"
        return question and before + question + after

    def reference(self, record: Record, names: dict[str, str]) -> str:
        value = one_answer(record[names["reference"]], self.maths, self.listed_are)
        return "" if is_blank(value) else self.text(record, as_text(value), "reference")

    def text(self, record: Record, text: str, role: str) -> str:
        if not isinstance(record, Cells):
            text, repairs = LOST_BACKSLASH.subn(lambda escape: ESCAPES[escape[0]], checked(text, role))
            self.repairs += repairs
        return tidy(text, role)

    def of_completion(self, record: Record, names: dict[str, str]) -> Record:
        if (completion := record[names["completion"]]) is None or completion != completion:
            raise Missing("the completion is missing")  # an empty one is a completion too
        values: Record = {"completion": checked(as_text(completion), "completion")}
        if "label" in names:
            if is_blank(record[names["label"]]):
                raise Missing("the label is missing")
            if (label := as_text(record[names["label"]]).strip().lower()) not in LABELS:
                raise ValueError(f"the label {label[:60]!r} is none of {', '.join(LABELS)}")
            values["label"] = LABELS[label]
        self.seen["finished"] = True
        return values | {"finished": LABELS.get(str(record.get("finished")).lower(), True)}


def _final_answer(value: Any) -> str:
    return verifier.reference_answer(as_passage(one_answer(value, True, "all")))


def pairs(columns: str) -> dict[str, str]:
    """What --columns says, by role. A template may hold commas."""
    named = {}
    for pair in filter(None, re.split(r",(?=\s*\w+\s*=|,|\Z)", columns)):
        role, _, name = map(str.strip, pair.partition("="))
        if not (name in ANSWER_IS if role == "answer_is" else name and role in COLUMNS):
            allowed = f"ROLE=NAME pairs with roles {', '.join(COLUMNS)}, and answer_is={'|'.join(ANSWER_IS)}"
            raise ValueError(f"--columns takes {allowed}; not {pair!r}")
        named[role] = name
    return named
