import json
import random
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest
from conftest import ROOT, run

from verifier import check, readable, verify


def table(text):
    return [tuple(line.split("  ~  ")) for line in text.strip().splitlines()]


EQUAL = table(r"""
1000  ~  1,000
1234567  ~  1{,}234{,}567
1000000  ~  1 000 000
7  ~  007
\frac{3}{4}  ~  0.75
\frac12  ~  ½
-\frac{3}{4}  ~  \dfrac{-3}{4}
\frac{11}{4}  ~  2\frac{3}{4}
-2.75  ~  -2 3/4
2.5  ~  2½
\frac{1}{6}  ~  0.1\overline{6}
\frac{2}{3}  ~  0.6667
3.14  ~  \pi
0.6666666667  ~  2/3
0.00012  ~  1.2e-4
3000000  ~  3 \times 10^6
2500000  ~  2.5 million
12  ~  twelve
40\%  ~  0.4
40  ~  40 percent
18  ~  \$18.00
-5  ~  -$5
5  ~  5 \text{ cm}
5 \text{ cm}^2  ~  5 square centimetres
60  ~  60 km/h
12  ~  12^{\text{th}} \text{ grade}
2\sqrt{3}  ~  \sqrt{12}
\frac{\sqrt2}{2}  ~  1/√2
-2  ~  \sqrt[3]{-8}
1+\sqrt{2}  ~  \sqrt{3+2\sqrt{2}}
2\pi  ~  π + π
1  ~  \ln e
3  ~  \log_2 8
0  ~  \sin \pi
\frac12  ~  \sin 30^\circ
120  ~  5!
10  ~  \binom{5}{2}
2i  ~  (1+i)^2
\frac{1-i}{2}  ~  \frac{1}{1+i}
-1  ~  e^{i\pi}
1011_2  ~  1011_{2}
30^\circ  ~  30
30^\circ  ~  \frac{\pi}{6}
x^2+2x+1  ~  (x+1)²
\sin 2x  ~  2\sin x\cos x
2^{n+1}  ~  2 \cdot 2^n
\frac{a+b}{ab}  ~  1/a + 1/b
2\ln x  ~  \ln(x^2)
n - \lfloor n/2 \rfloor  ~  -\lfloor n/2 \rfloor + n
5  ~  x = 5
82  ~  56 + 26 = 82
\sqrt{2}  ~  \sqrt{2} \approx 1.41
y = 2x + 1  ~  4x - 2y + 2 = 0
f(x) = 2x  ~  f(t) = t + t
(1, 3]  ~  1 < x \le 3
[2, \infty)  ~  x ≥ 2
(-\infty, 0) \cup (1, \infty)  ~  x > 1 \text{ or } x < 0
(-\infty, 3) \cup (3, \infty)  ~  x \neq 3
\{x | x > 1\}  ~  (1, +∞)
(-\infty, \infty)  ~  \mathbb{R}
x + y > 1  ~  2 < 2x + 2y
(1, 2, 3)  ~  \langle 1, 2, 3 \rangle
(1, 200)  ~  (1,200)
(3, 4)  ~  x = 3, y = 4
1, 2, 3  ~  \{3, 1, 2\}
-1, 4  ~  x = 4 \text{ or } x = -1
1 \pm \sqrt{2}  ~  1 - \sqrt2, 1 + \sqrt2
(1,2),(3,4)  ~  (3, 4) and (1, 2)
\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix}  ~  [[1, 2], [3, 4]]
\begin{bmatrix} 1/2 \\ 2 \end{bmatrix}  ~  (0.5, 2)
5:8  ~  10 : 16
\text{(C)}  ~  C) 12
4:30 \text{ p.m.}  ~  04:30 PM
Yes  ~  \text{true}
\text{East}  ~  east
-3  ~  −３
0.05  ~  5e-2
\frac{1}{3000}  ~  3.333e-4
2\eta  ~  \eta + \eta
n 2^{n}  ~  2^n n
3  ~  3 \text{ m/s}
20 \text{ kJ}  ~  20
60 \text{ mph}  ~  60 miles per hour
5  ~  5 red apples
5  ~  5 years old
\text{(B) } 45  ~  (B) 45.0
(-1)^{k}  ~  (-1)^{k+2}
""")
DIFFERENT = table(r"""
12  ~  13
55  ~  31 + 24 = 56
12  ~  -12
10^{30}  ~  10^{30} + 1
2^{-200}  ~  0
e^{-300}  ~  0
\frac{1}{3}  ~  0.3343
6  ~  6 3/4
63/4  ~  6 3/4
15  ~  15\pi
7  ~  8 \text{ thousand}
1+i  ~  1-i
|x|  ~  x
x^2  ~  x^3
(1, 2)  ~  (2, 1)
(1, 2]  ~  (1, 2)
x > 1  ~  x < 1
1, 2  ~  1, 3
1, 1, 2  ~  1, 2, 2
a = 1, b = 2  ~  a = 2, b = 1
x + y = 1  ~  x - y = 1
[1, 2; 3, 4]  ~  [1, 3; 2, 4]
A  ~  B
yes  ~  no
4:30 pm  ~  4:30 am
1:10  ~  2:30
100,200  ~  100,300
(-1)^k  ~  (-1)^{2k}
(-1)^{m+n}  ~  (-1)^{2m+2n}
i^{n}  ~  i^{3n}
\text{(B) } 45  ~  (B) 46
""")
UNSURE = table(r"""
\frac{1}{3}  ~  0.33
0.25  ~  \frac{20}{81}
12.35  ~  12.349
5 \text{ cm}  ~  5 \text{ m}
11  ~  1011_2
5  ~  5 \text{ or more}
5  ~  5 squared
5  ~  5x
2  ~  2 xyz
5  ~  2x + 3 = 5
x = 5  ~  y = 5
5  ~  x > 5
5  ~  \pm 5
5  ~  5 6
5  ~  5 +
5  ~  5, 6
1, 2  ~  2
(1, 2)  ~  y = 1, x = 2
-2, 1  ~  (-2, 1)
1  ~  \frac{0}{0}
(-1)^k  ~  1
1:10  ~  2:20
100,200  ~  200,100
1.5  ~  1,500
2e - 1 + 0  ~  2e-1
3  ~  3 halves
3  ~  3 hundredths
3  ~  3 doubled
3  ~  3 kT
5 \text{ mW}  ~  5 \text{ MW}
30^\circ \text{ north}  ~  30^\circ \text{ south}
15\%  ~  15\% \text{ less}
21  ~  x = 3 = 21
21  ~  [7 + 4] + 10 \text{ apples}
\frac{3}{4}  ~  \frac{1}{2} + \frac{1}{4}
1  ~  1 + e^{-500}
7  ~  __import__('os').getpid()
""")


@pytest.mark.parametrize(
    "reference, answer, status",
    [(*row, "correct") for row in EQUAL]
    + [(*row, "wrong") for row in DIFFERENT]
    + [(*row, "undecided") for row in UNSURE],
)
def test_equivalence(reference, answer, status):
    verdict = check(reference, f"So we get $\\boxed{{{answer}}}$.")
    assert (verdict.status, verdict.answer) == (status, answer), verdict.reason


STATING = [
    r"\boxed{@}",
    r"\fbox{@}",
    r"\boxed @",
    "3 + 4 = 7\n#### @",
    "More are red than not\n#### @",
    "#### 1. Add\nWe add 3.\n#### Result\nThe answer is @.",
    "The answer is @.",
    "The answer is @ because 6 * 7 makes it.",
    "The final answer is: $@$. I hope it is correct.",
    "The answer is:\n\\[\n@\n\\]",
    "6 * 7\nA: @",
    "<answer> @ </answer>",
    r"<answer>\boxed{@}</answer>",
    '```json\n{\n "answer": "@",\n "reasoning": "the answer is 3 at first"\n}\n```',
    '{"reasoning": "6 * 7", "answer": @}',
    "**Final Answer:** @",
    "### Answer\n**@**",
    "She buys 6 packs of 7. So she pays $@ at the till.",
    "After 3 days she has @ apples.",
    "It takes 6 * 7 = **@** days for 3 of them.",
    "@",
    "There are @ in all. I hope this helps!",
    r"Therefore, Frank answered $\boxed{@}$ questions.",
    r"<think>\boxed{9}</think> \boxed{@}",
    r"I get \boxed{9}. Wait, I miscounted: \boxed{@}",
    r"I get \boxed{9}. Actually, the answer is @.",
    r"Put it in \boxed{}. \boxed{@}, that is \boxed{@.0}",
    r"The count of those that are not prime is \boxed{@}.",
]


@pytest.mark.parametrize("form", STATING)
def test_extraction(form):
    assert check("42", form.replace("@", "42")).status == "correct"
    assert check("42", form.replace("@", "43")).status == "wrong"


@pytest.mark.parametrize(
    "completion",
    [
        "",
        "Step 42: add them.",
        "The answer is 42 or 43.",
        "The answer is 42. Or maybe 43.",
        "The answer is not 42.",
        "I don't think the answer is 42.",
        "Maybe the answer is 42.",
        "The answer could be 42.",
        "The answer is at least 42.",
        "It is more than 42.",
        "The answer is 41. The answer is 42.",
        "Is it 42?",
        "The answer is 42. It could also be 43.",
        "The answer is 43, but it could also be 42.",
        "A common wrong answer is 42.",
        "Suppose the answer is 42.",
        "The answer is 42...",
        "The answer is 42!",
        "He ate 42 thirds of it.",
        "To calculate 34 + 8, you simply add the values together.",
        r"\boxed{6 \times 7}",
        r"It is not \boxed{42}.",
        r"41 or \boxed{42}",
        r"\boxed{42} is wrong.",
        r"\boxed{42}. No, that is wrong.",
        r"\boxed{41} \boxed{42}",
        r"\boxed{42}. The answer is 43.",
        r"\boxed{1} wait \boxed{2} wait \boxed{3} wait \boxed{42}",
        r"\boxed{42",
        r"\boxed{42}. Wait, it is \boxed{4",
        "<answer>42",
        '{"answer": "42',
        r"<think>\boxed{42}",
        r"<think>\boxed{42}</think>",
        "We add them. Then we have 42",
        "The answer is divisible by 42.",
        "The answer exceeds 42.",
        "It is 42 to the power of two.",
        r"2\boxed{42}",
        r"\sqrt{\boxed{42}}",
        r"\boxed{42}^2",
        r"\boxed{42} + 1",
        r"\boxed{42} million",
        r"\boxed{42} fifths",
        r"It is 41, or \boxed{42}.",
        r"So we can rule out \boxed{42}.",
        r"So it is a multiple of \boxed{42}.",
        r"One might get \boxed{42}.",
        r"\boxed{42}. Hmm, no. It's 43.",
        "It is blue.\n\nQ: What is 6 * 7?\nA: 42",
    ],
)
def test_no_commitment_is_never_correct(completion):
    verdict = check("42", completion)
    assert verdict.status == "undecided" and verdict.reason


@pytest.mark.parametrize("reference", ["$42$", "$42$.", "6 * 7 = <<6*7=42>>42\n#### 42", r"Thus $\boxed{42}$."])
def test_forms_of_reference(reference):
    assert verify(reference, "The answer is 42.") and not verify(reference, "The answer is 6.")


@pytest.mark.parametrize("file", ["reported.jsonl", "misgraded.jsonl", "credited.jsonl"])
def test_reported_faults(file):
    """All are model-written and model-labelled, after public bug reports and completions."""
    for line in (ROOT / "tests" / file).read_text(encoding="utf-8").splitlines():
        row = json.loads(line)
        assert check(row["reference"], row["completion"], row.get("question", "")).status in row["allowed"], row


def test_notation_keeps_a_value_and_a_change_does_not():
    rng = random.Random(0)

    def write(x):
        k, (whole, rest) = rng.randint(2, 9), divmod(abs(x.numerator), x.denominator)
        sign, p, q = "-" * (x < 0), abs(x.numerator), x.denominator
        forms = [f"{p}/{q}", rf"\frac{{{k * p}}}{{{k * q}}}", rf"{whole}\tfrac{{{rest}}}{{{q}}}"]
        return sign + rng.choice([*forms, rf"\sqrt{{{p * p}}} \div {q}", f"{p} × {q}^{{-1}}"])

    for _ in range(300):
        x = Fraction(rng.randint(-(10**6), 10**6), rng.randint(1, 999))
        assert check(write(x), rf"\boxed{{{write(x)}}}").status == "correct"
        other = x + Fraction(rng.choice([-1, 1]), 10 ** rng.randint(0, 12))
        assert check(write(x), rf"\boxed{{{write(other)}}}").status == "wrong"


PIECES = r"""0 1 2 17 .5 1e9 x y n e i \pi \infty - + * / ^ _ ! % ° ( ) [ ] { } \{ \} | , ; : = < \le \ne \in ± ≈
\frac \sqrt \binom \sin \tan \ln \log \arcsin \exp \lfloor \rfloor \cup \text{ \\ & \begin{pmatrix} \end{pmatrix}
or cm million $ ** ² ٣ ½ \overline{3} A RR (1,2) x=1 x>1 #### \boxed{ "answer": <answer>""".split()


def test_arbitrary_text_never_raises():
    rng, seen = random.Random(0), set()
    for _ in range(4000):
        a, b = (rng.choice(["", " "]).join(rng.choices(PIECES, k=rng.randint(1, 5))) for _ in range(2))
        seen |= {check(a, rf"\boxed{{{b}}}").status, check(b, f"The answer is {a}").status, check(a, b).status}
    assert seen == {"correct", "wrong", "undecided"}


@pytest.mark.parametrize(
    "answer",
    ["9^{9^{9^9}}", "(10^9)!", "(99!)!", "e^{e^{e^{e^{e}}}}", r"\binom{10^9}{10^8}", "1e999999999", "9" * 5000]
    + ["(" * 400 + "1" + ")" * 400, r"\sqrt" * 150 + "2", "-" * 900 + "1", r"\sin(10^{3000})", "x^{x^{x^{x^x}}}"],
)
def test_explosive_answers_are_undecided_in_little_memory(answer):
    tracemalloc.start()
    status = check("3", rf"\boxed{{{answer}}}").status
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert status == "undecided" and peak < 20e6


def test_long_text():
    assert verify("3", "words " * 170_000 + r"\boxed{3}")
    assert "characters" in check("3", "words " * 400_000 + r"\boxed{3}").reason
    assert readable("x + 1") and not readable("see the proof on page 3 of the book")


def test_threads_agree():
    def statuses(shift):
        return [check(f"{shift} + \\arcsin(1/2) + {i}", rf"\boxed{{\pi/6 + {i + shift}}}").status for i in range(20)]

    with ThreadPoolExecutor(4) as pool:
        assert {s for result in pool.map(statuses, range(8)) for s in result} == {"correct"}


def test_works_alone_from_the_command_line(tmp_path):
    shutil.copy(ROOT / "verifier.py", tmp_path)
    shutil.copytree(ROOT / "verifier_math", tmp_path / "verifier_math")
    assert run("verifier.py", "-1/2", "The answer is -0.5", cwd=tmp_path).startswith("correct: it equals")


def test_as_a_library():
    assert check(18, "#### 18") and check(0.5, "#### 1/2") and verify(Fraction(1, 3), "#### 1/3")
    assert not check("18", "#### 19") and not check("18", "I do not know")
    with pytest.raises(TypeError, match="list.*Of a chat"):
        check("18", [{"role": "assistant", "content": "#### 18"}])


def test_a_conversion_of_units_is_not_a_false_equation():
    assert check("2", r"\boxed{2 hours = 120 minutes}").status == "undecided"
    assert check("43", r"\boxed{6 * 7 = 43}").status == "undecided"


@pytest.mark.parametrize(
    "question, reference, completion",
    [
        ("", "B", r"\boxed{B} But looking again, (d) fits better."),
        ("", "D", "A) 12.\nB) 14.\nC) 16.\nD) 18."),
        ("", "12", "Possible answer:\n- 12\n- 14"),
        ("", "12", "Answer:\n12\n14\n16"),
        ("", "12", "B: 30\nA: 12"),
        ("", "$5", "The answer is €5."),
        ("", "5 cents", "The answer is $5."),
        ("", "nRT", r"\boxed{nrt}"),
        ("", "42", r"[THINK]\boxed{42}"),
        ("", "42", r"<|channel>thought\n\boxed{42}<channel|>I cannot say."),
        ("", "42", r"<|channel|>analysis<|message|>\boxed{42}<|end|>"),
        ("Write 6/8 in lowest terms.", r"\frac{3}{4}", r"\boxed{\frac{12}{16}}"),
        (r"Simplify the root of 48.", r"4\sqrt{3}", r"\boxed{2\sqrt{12}}"),
        ("Sort these: 0.5, 0.1, 0.3", "0.1, 0.3, 0.5", "The answer is 0.3, 0.1 and 0.5."),
    ],
)
def test_what_is_not_surely_right_is_not_credited(question, reference, completion):
    assert not verify(reference, completion, question)


@pytest.mark.parametrize(
    "question, reference, completion",
    [
        ("", "B", "The answer is B. I chose B since mercury is a liquid."),
        ("", "$5", "The answer is 5 dollars."),
        ("", "Paris", "The answer is paris."),
        ("", "42", r"[THINK]\boxed{13}[/THINK]The answer is 42."),
        ("Factor x^2 - 4.", "(x-2)(x+2)", r"\boxed{(x+2)(x-2)}"),
        ("Sort 5, 1/2 and 2.", "0.5, 2, 5", r"\boxed{\frac{1}{2}, 2, 5}"),
        ("Find the roots, in any order.", "2, 5", r"\boxed{5, 2}"),
    ],
)
def test_their_right_neighbours_are(question, reference, completion):
    assert verify(reference, completion, question)


BOX = r"\(\boxed{@}\)"
IN_OTHER_LANGUAGES = [
    f"所以，他们一共有{BOX}个苹果。",
    f"最终答案：{BOX}",
    f"不是质数的数一共有 {BOX} 个。",
    f"全程是 {BOX} 千米。",
    r"答案是 $\boxed{@\text{ 元}}$。",
    f"したがって、答えは {BOX} です。",
    f"따라서 정답은 {BOX}입니다.",
    f"Итак, всего получается {BOX} яблока.",
    f"Ответ — {BOX}.",
    f"La réponse est donc {BOX}.",
    f"Quindi il risultato è {BOX}.",
    f"Portanto, no total são {BOX} maçãs.",
    f"El viaje dura {BOX} días.",
    f"Het antwoord is dus {BOX}.",
    f"Jadi, jawabannya adalah {BOX}.",
    f"Vậy đáp án là {BOX}.",
    f"Sonuç olarak cevap {BOX} olur.",
    f"Άρα έχει {BOX} μήλα.",
    f"अतः उत्तर {BOX} है।",
    f"إذن الإجابة هي {BOX}.",
    f"ดังนั้น คำตอบคือ {BOX} บาท",
    f"Kwa hiyo jibu ni {BOX}.",
]
WITH_OTHER_TEXT = [
    "**Answer: @** ✔️",
    f"✅ Final answer: {BOX} 🎉",
    f"#### 1) Pens\n3 × 4 = 12\n#### 2 pads\n2 × 15 = 30\nThe total is {BOX}.",
    f"#### 25% off\n80 × 0.75 = 60\n\nSo it costs {BOX}.",
    f"#### 1)\n3 × 4 = 12\nThe total is {BOX}.",
    "The answer is @.Human: What is 2 + 3?\nAssistant: The answer is 5.",
    f"So it is {BOX}. User: And 2 + 3? Assistant: \\boxed{{5}}",
    "The answer is @. Question: What is 2 + 3? The answer is 5.",
    f"It is {BOX}.\nCheck: 30 + 12 - 12 = 30",
]


@pytest.mark.parametrize("form", IN_OTHER_LANGUAGES + WITH_OTHER_TEXT)
def test_a_final_answer_is_read_whatever_stands_around_it(form):
    assert check("42", form.replace("@", "42")).status == "correct"
    assert check("42", form.replace("@", "43")).status == "wrong"


@pytest.mark.parametrize(
    "form",
    [
        f"答案不是 {BOX}。",
        f"答案可能是 {BOX}。",
        f"结果大于 {BOX}。",
        f"一共有 {BOX} 万元。",
        r"答案是 $\boxed{42万}$。",
        f"答案是 {BOX} 或 43。",
        f"答案是 {BOX} 吗？",
        f"答えは {BOX} ではありません。",
        f"정답은 {BOX}이 아닙니다.",
        f"Die Antwort ist nicht {BOX}.",
        f"Es sind 41 oder {BOX}.",
        f"Das sind {BOX} Millionen.",
        f"La respuesta no es {BOX}.",
        f"Ce n'est pas {BOX}.",
        f"Ответ не равен {BOX}.",
        f"Всего {BOX} тысячи.",
        f"Cevap {BOX} değildir.",
        f"Tom ate twice {BOX}.",
        f"The answer is {BOX} ❌",
        f"Pens: {BOX}\nPads: 2 × 15 = 30\nIn all she pays 42 + 30 = 72 dollars.",
        f"The pens cost {BOX}. With the pads, she pays 72 dollars.",
        f"Pens: {BOX}, and 42 + 30 = 72 in all.",
        f"笔：{BOX}元。一共 42 + 30 = 72 元。",
    ],
)
def test_a_box_that_is_denied_scaled_or_superseded_is_undecided(form):
    assert check("42", form.replace("@", "42")).status == "undecided"
