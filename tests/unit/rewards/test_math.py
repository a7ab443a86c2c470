"""The math reward, against math-verify used as its documentation advises, and where it must do better."""

import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from truetune.notices import recorded_notices
from truetune.rl.rewards import built_in, math_judge
from truetune.rl.rewards.built_in import math_answer
from truetune.rl.rewards.math_judge import MathJudge, shared_judge
from truetune.rl.rewards.math_text import MathText

# A reference, the same value in another form, and another value. Model-written.
LATEX = [
    (r"2\sqrt{5} \text{ inches}", r"\sqrt{20}", "2"),
    (r"4 \text{ and } 9", "9, 4", "9"),
    ("4abc + 1", "1 + 4cba", "1"),
    (r"\$14.60", "14.6", "14"),
    (r"\frac{3}{4}", "0.75", r"\frac{4}{3}"),
    (r"-\dfrac{1}{3}", "-0.333333", "0.333333"),
    (r"\frac{\pi}{2}", r"0.5\pi", r"\pi"),
    (r"90^\circ", "90", "180"),
    (r"25\%", "0.25", "0.52"),
    (r"10,\!000", "10^4", "10"),
    ("1{,}234", "1234", "234"),
    (r"(-\infty, 2] \cup (3, 4)", r"(3,4) \cup (-\infty,2]", r"(-\infty, 2) \cup (3, 4)"),
    (r"\left( 3, \frac{\pi}{2} \right)", r"(3, \pi/2)", r"(\pi/2, 3)"),
    (r"\{1, 2, 3\}", r"\{3, 2, 1\}", r"\{1, 2\}"),
    ("x^2 + 2x + 1", "(x+1)^2", "(x-1)^2"),
    ("y = 2x + 3", "y = 3 + 2x", "y = 2x"),
    ("x = 5", "5", "6"),
    (r"1 < x \le 2", "(1, 2]", "1 < x < 2"),
    ("6 - 5i", "-5i + 6", "6"),
    (r"\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix}", r"\begin{bmatrix}1&2\\3&4\end{bmatrix}", "4"),
    (r"\text{Evelyn}", r"\text{Evelyn}", r"\text{Carla}"),
    (r"\text{(C)}", "C", "B"),
    (r"1\frac{1}{2}", "1.5", "0.5"),
    (r"\sin x \cos x", r"\cos x \sin x", r"\sin x"),
    (r"\log_2 8", "3", "8"),
    ("5!", "120", "5"),
    (r"3 \pm \sqrt{2}", r"3 - \sqrt{2}, 3 + \sqrt{2}", "3"),
    (r"12 \text{ cm}^2", "12", "2"),
    (r"6.02 \times 10^{23}", r"6.02 \cdot 10^{23}", "6.02"),
]


def advised(reference, completion):
    """The reference is LaTeX in delimiters, and the reply's box comes first."""
    from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse, verify

    wanted = parse(f"${reference}$", [LatexExtractionConfig()], parsing_timeout=None)
    given = parse(
        completion, [LatexExtractionConfig(boxed_match_priority=0), ExprExtractionConfig()], parsing_timeout=None
    )
    return float(verify(wanted, given, timeout_seconds=None))


def test_latex_is_compared_by_value():
    for reference, same, other in LATEX:
        replies = [rf"After 3 steps we get $\boxed{{{same}}}$.", other, reference, ""]
        assert math_answer(replies, [reference] * 4) == [1, 0, 1, 0], reference


@pytest.mark.on_request
def test_it_agrees_with_math_verify_on_latex():
    for reference, same, other in LATEX:
        replies = [rf"After 3 steps we get $\boxed{{{answer}}}$." for answer in (reference, same, other)]
        found = math_answer([*replies, reference, ""], [reference] * 5)
        assert found[:3] == [advised(reference, reply) for reply in replies], reference
        assert found == [1, 1, 0, 1, 0], reference


@pytest.mark.parametrize("every", [40, pytest.param(1, marks=pytest.mark.on_request)])
def test_it_agrees_with_math_verify_on_gsm8k(shared_data, every):
    """On the test set. The replies are made from its worked solutions."""
    solutions = [json.loads(line)["answer"] for line in (shared_data / "gsm8k_test.jsonl").read_text().splitlines()]
    for solution in solutions[::every]:
        work, _, number = solution.rpartition("#### ")
        wrong = int(number.replace(",", "")) + 1
        replies = [rf"{work}So it is \boxed{{{number}}}.", f"So she has {number}.", f"{work}The answer is {wrong}."]
        assert math_answer(replies, [solution] * 3) == [advised(number, reply) for reply in replies] == [1, 1, 0]
        assert math_answer([solution], [solution]) == [1]


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        (r"9.1 \times 10^{-31}", ["9.1e-31", r"\boxed{91 \cdot 10^{-32}}", "It is 9.1 × 10^-31 kg."], ["0", "9.1"]),
        (r"9.1 \times 10^{-31}", ["So about 9.1e-31 kg"], [r"\boxed{1.6 \times 10^{-19}}", r"9.2 \times 10^{-31}"]),
        (r"6.02 \times 10^{23}", [r"60.2 \cdot 10^{22}", "6.02e23"], ["6.021e23"]),
        ("(1, 0.0000001)", ["(1, 10^{-7})"], ["(1, 0.0000002)", "(1, 0)"]),
        ("0", ["0.0"], ["0.00000001", ""]),
        ("1200", [r"\boxed{1\,200}", "1 200", "It is 1\u202f200 now", r"\$1{,}200", "**$1,200**"], ["200", "1"]),
        ("-5", ["\u22125", "It is \u22125.", "\\boxed{\u22125}"], ["5"]),
        ("\u22125", ["-5"], ["5"]),
        ("$14.60", ["14.6", r"\boxed{$14.60}", "It costs $14.60, not much."], ["14", "60"]),
        ("5 apples", ["5", r"\boxed{5 apples}"], ["6"]),
        (r"2\sqrt{5} inches", [r"\sqrt{20}", r"The answer is 2\sqrt{5} inches long. Not 2."], ["2"]),
        ("4 and 9", [r"$\boxed{4}$ and $\boxed{9}$"], ["9", r"\boxed{4}"]),
        ("abc + 1", ["1 + abc"], ["1"]),
        ("2", [r"First \boxed{1}. No, wait: \boxed{2}"], [r"2\sqrt{2}", r"\boxed{1} or \boxed{2}", "#### 1 or 2"]),
        ("42", ["The answer is 42 (6 times 7).", r"\boxed{\text{42 apples}}", "Answer:\n\\[\n42\n\\]\nNot 7"], ["7"]),
        ("7", ["Answer:\n1. Add 3 and 4.\n2. We get 7.", "The answer is simple.\nIt is 7"], ["Answer: 1. Not 7"]),
        ("5 million", ["5,000,000", r"5 \times 10^6"], ["5"]),
        ("2 hours 30 minutes", [r"2\text{ hours } 30\text{ minutes}"], ["2", "30"]),
        ("no solution", [r"\boxed{\text{no solution}}"], ["0", "one solution"]),
        ("3 xy", ["3yx"], ["3"]),
        ("√2 + x²", ["x**2 + sqrt(2)"], ["2"]),
        ("She has 3 + 4 = 7 apples.", ["7"], ["3"]),
        ("2m", ["m + m", "2 m", r"2\text{ m}"], ["2", "2s", "So it is $2$."]),
        ("2", ["2 m", r"2\,\mathrm{m}", "2cm", "2 cm^2", "2km/h", "2 m/s", "2°", r"So $2\text{ cm}$ is left."], []),
        ("2", [r"2^\circ \text{C}", r"x = 2 \text{ m}"], ["2m", "2t", r"2\mathrm{e}", "So it is $2m$."]),
        (r"\pi r^2 h", [r"h \pi r^2"], [r"\pi r^2"]),
        (r"\frac{1}{2} mv^2", [r"\frac{m v^2}{2}"], ["0.5"]),
        (r"3 \times 10^8 m/s", ["3e8", "300000000m/s"], ["3e8 km/s"]),
        ("25", ["25th", "25 °C", r"25^{\circ}C", "x = 25cm"], ["25C"]),
        (r"x \text{ is even}", [r"x\text{ is even}"], [r"x \text{ is odd}"]),
        (r"20\% \text{ increase}", [r"20\%"], [r"20\% \text{ decrease}"]),
        ("50", ["50%", "It is 50 percent."], ["0.5", "0.5%"]),
        ("12.5", [r"\boxed{12.5\%}", "So it is 12.5%."], ["0.125", "12.6%"]),
        (r"12.5\%", ["12.5", "0.125"], [r"0.125\%", r"1250\%"]),
        ("0.5", ["50%"], ["0.5%", "50"]),
        ("2 n + 3 m", ["3m + 2n"], ["2n + 3"]),
        (r"3 + 2\mathbf{i}", ["2i + 3"], ["5"]),
        (r"3 \text{ cm}, 4 \text{ cm}", ["3, 4"], ["3", "4"]),
        (r"5 \text{ million}", ["5000000", "5 million"], ["5"]),
        (r"5 \text{ cm}", ["5 centimeters", "5", "5 units"], [r"5 \text{ km}", "5 inches", "5 kg"]),
        ("60 mph", ["60 miles per hour"], ["60 km/h"]),
        ("5 hours", ["5 h", "The answer is 5 hrs."], ["The answer is 5 minutes."]),
        ("12:30", ["It ends at 12:30.", r"12\!:\!30", "12:30 PM"], ["2:5", "0.4", "It ends at 11:30.", "30"]),
        ("2:5", [r"\frac{2}{5}", "The ratio is 2:5.", "40:100"], ["12:30", "5:2"]),
        ("1:15", ["01:15"], ["2:30"]),
        ("3:00 PM", [r"3\text{ p.m.}", "3:00"], ["3:00 AM", "4:00 PM"]),
        ("1:2:3", ["1 : 2 : 3"], ["1:3:2", "1:6"]),
        ("2023-01-05", ["2023-1-5"], ["2023-05-01", "2017"]),
        ("1/2/2020", ["01/02/2020"], ["2/4/2020"]),
        ("101_2", ["101_{2}", "101"], ["101_3"]),
        ("east", ["East", r"\text{east}"], ["seat"]),
        ("2 1/2", ["2.5"], ["1", "10.5"]),
        (r"0.1\overline{6}", [r"\frac{1}{6}"], ["0.1", "0.16"]),
        (r"1.5 \times 10^{-400}", ["15e-401"], ["2.5e-400", "0", "1.5e-1000"]),
        ("10^{-400}", ["1e-400"], ["10^{-500}"]),
        (r"6.02 \times 10^{400}", ["60.2e399"], ["6.03e400"]),
    ],
)
def test_forms_that_need_more_than_math_verify(reference, right, wrong):
    assert math_answer(right + wrong, [reference] * len(right + wrong)) == [1] * len(right) + [0] * len(wrong)


@pytest.mark.parametrize(
    "mark",
    [
        "<answer>@</answer>",
        "#### @",
        r"\boxed{@}",
        r"\fbox {@}",
        "The answer is @",
        "**Final Answer:** $@$",
        "Answer:\n@",
    ],
)
def test_the_marked_answer_counts_whatever_follows(mark):
    for after in ["", ".", ". That took $7$ steps.", "\nCheck: 3 + 4 = 7", ", found in 7 steps", "\n#### Notes\nOr 7"]:
        reply = "Start from 7.\n" + mark.replace("@", "42") + after
        assert math_answer([reply] * 2, ["42", "7"]) == [1, 0], reply


def test_a_time_out_is_counted_and_said_off_the_main_thread(monkeypatch):
    judge = MathJudge(seconds=1.5)
    monkeypatch.setattr(math_judge, "_ATTEMPTS", 1)  # each starts a process
    monkeypatch.setattr(built_in, "shared_judge", lambda: judge)
    logged = []
    with recorded_notices() as notices, ThreadPoolExecutor(1) as pool:
        replies = ["4", r"\boxed{9^{9^{9^9}}}"]
        rewards = pool.submit(math_answer, replies, ["4", "4"], lambda *entry: logged.append(entry)).result()
    assert rewards == [1, 0] and logged == [("math_timeouts", False), ("math_timeouts", True)]
    assert [each.code for each in notices] == ["math_timeouts"]


def test_a_comparison_is_tried_again_in_a_new_process():
    judge, pair = shared_judge(), (MathText("4", True), MathText("2 + 2", True))
    assert judge.is_equal(*pair) is True
    psutil.Process(judge._process.pid).kill()  # as its time limit does after a pause of the machine
    assert judge.is_equal(*pair) is True
