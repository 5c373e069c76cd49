"""Built-in metrics grade the final answer alone, and `math` gives no credit for another value."""

import copy

import pytest

from swiftlite import RequestConfig, evaluate
from tests.support import models

BUILT_IN = ["acc", "exact_match", "math", "rouge"]
NAMES = ["acc", "exact_match", "math", "rouge-1"]


def marks(evaluation):
    return [{mark for name in NAMES for mark in row["scores"][name]} for row in evaluation.rows]


@pytest.mark.parametrize(
    ("opening", "closing"),
    [
        ("<think>\n", "\n</think>\n\n"),
        ("", "</think>"),
        ("<think>a</think>\n<think>", "</think>"),
        ("[THINK]", "[/THINK]"),
        ("<|channel>thought\n", "<channel|>"),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_thought_is_not_graded(score, opening, closing):
    response = rf"{opening}It is \boxed{{14}}{closing}13"
    cut = {"labels": "14", "response": f"{opening}14", "finish_reason": "length"}
    rows = [("13", response), (response, "13"), ("14", response), cut]
    assert marks(score(BUILT_IN, *rows)) == [{1}, {1}, {0}, {0}]


def test_vote_is_among_final_answers(score):
    found = score(["acc", "math"], ("1", "<think>a</think>1", "<think>b</think>1", "2", *["<think>2"] * 3))
    assert (found.scores["acc maj@6"].value, found.scores["math maj@6"].value) == (1, 1)


def test_own_function_gets_the_whole_response(score):
    assert score(lambda response, label: len(response), ("a", "<think>b</think>a")).scores["<lambda>"].value == 17


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("by_template", [False, True])
def test_thought_whose_markers_are_not_in_the_text(load, special, by_template):
    tokenizer = copy.deepcopy(models.smol_tokenizer())
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=special)
    if by_template:
        tokenizer.chat_template += "<think>"
    model = models.scripted([*tokenizer.encode("\n<think>4</think>5"), models.EOS], vocab_size=len(tokenizer))
    engine, rows = load(model, tokenizer=tokenizer), [{"query": "Q", "answer": answer} for answer in "45"]
    cut = evaluate(engine, rows, BUILT_IN, RequestConfig(temperature=0, max_tokens=2 - by_template))
    assert (cut.rows[0]["response"].removeprefix("<think>"), marks(cut)) == ("4", [{0}, {0}])
    for split in (False, True):
        assert marks(evaluate(engine, rows, BUILT_IN, RequestConfig(temperature=0, split_reasoning=split))) == [
            {0},
            {1},
        ]


@pytest.mark.parametrize(
    "form",
    [
        *("Answer:18", "Answer: 18", "ANSWER: $18", "**Answer:** 18", "**Final Answer**\n\n18", "Answer: **18**."),
        *("### Answer\n18", "Final answer: $18$", "The answer is 18.", "So the answer is: 18 eggs in 3 days."),
        *("Final Answer: The final answer is $18$. I hope it is correct.", "The answer is 18, not 14."),
        *("#### 18", "So #### 18", "<answer>18</answer>", "<answer>\n18\n</answer>\nIt took 3 steps.", "<answer> 18"),
        *('{"answer": 18, "steps": 3}', '{"answer": "18"}', "<|begin_of_box|>18<|end_of_box|>", r"\fbox{18}"),
        *("\u7b54\u6848\uff1a18", "\u7b54\u6848\u662f18\u4e2a\u3002", "Answer: She makes $18 a day."),
        *("Answer:\n\\[\n\\frac{36}{2}\n\\]", "Answer: 18\nConfidence: 90", "Answer: x = 18"),
        *(r"No, it is \boxed{18}", r"\boxed{18}. The answer is correct.", "\\boxed{18}\n#### 2. Check\nIt holds."),
        *("Answer: 18<|im_end|>", "Answer: `18`", "The answer is 18\u00b0.", "<answer>She has 3 bags, so 18.</answer>"),
        *("\\boxed{18}\nIf the answer is 14, it fails.", r"\boxed{18} goes in <answer> tags", "\\boxed{18}\n#### Done"),
        *(r"\boxed{18}, and the answer is checked in 3 ways", r"\boxed{18}, so I write \boxed{}"),
        *(r"\boxed{\text{The total is } 18}", r"\boxed{\text{Total: 18 eggs}}", "The answer is therefore 18."),
        *("Answer: 18\n#### 1\nCheck it.\n#### 2 Again\nIt holds.", "#### 1\nAdd.\n#### 2\nDouble.\n#### 18\nDone."),
        "\\boxed{18}\nThis answer is 3 times the price.",
        *("A: 18", "**A:** $18.", "Ans: 18", "Solution: 18", "Final result: 18", "That is all. A: 18"),
        *("<solution>18</solution>", "<SOLUTION>\n18\n</SOLUTION>", "<final-answer>18</final-answer>"),
        *("[ANSWER]18[/ANSWER]", "<|begin_of_solution|>18<|end_of_solution|>", "<solution>It is 18.</solution>"),
        *("Answer: B) 18", "The answer is (B) 18.", r"\boxed{\textbf{(B) } 18}", "The answer is 18 correct answers."),
    ],
)
def test_last_stated_answer_wins(score, form):
    texts = [earlier + form for earlier in ("", "Perhaps \\boxed{14}.\n", "The final answer is 14. Or not.\n")]
    found = score("math", ("18", *texts), ("14", *texts))
    assert [row["scores"]["math"] for row in found.rows] == [[1] * 3, [0] * 3]


@pytest.mark.parametrize(
    "remark",
    [
        *("The answer is 100% correct", "The answer is **100%** right!", r"My answer is $100\%$ accurate, I think."),
        *("The answer is 100 percent certain.", "The answer is 100% likely to be right.", "The answer is 100% sure."),
        *("Confidence in the answer: 100%", "Check the answer: 100 - 82", "The answer is correct."),
    ],
)
def test_remark_on_the_answer_is_no_answer(score, remark):
    texts = [f"{answer}\n{remark}" for answer in (r"\boxed{18}", "Answer: 18", "The answer is 18.", "A: 18")]
    found = score("math", ("18", *texts), ("100", *texts), ("B", *(text.replace("18", "B") for text in texts)))
    assert [row["scores"]["math"] for row in found.rows] == [[1] * 4, [0] * 4, [1] * 4]


@pytest.mark.parametrize(
    "response",
    [
        *(r"\boxed{18}, so the answer is 3 times the price.", r"\boxed{18}. The answer is 3 more than Tom's."),
        *(r"\boxed{18}. The answer is even.", "It is 18. The answer is 3% likely to be wrong."),
        *("\\boxed{18}\nA: 3\nB: 15", "A: 3 hens lay eggs. Each lays 6. That makes 18.", "A: 3\n\nSo we get 18."),
        *("<answer>18</answer><solution>Take 6 and multiply by 3.</solution>", "Solution:\n3 hens lay 6 each, so 18."),
        *("21 - 3. The answer is 18 more than Tom's.", "The answer is 18% correct.", "It is 3. Answer: 18% correct"),
        r"\boxed{3}. Check the answer: 3 + 2 = 20 fails, so \boxed{18}",
    ],
)
def test_working_is_no_answer(score, response):
    assert [row["scores"]["math"] for row in score("math", ("18", response), ("3", response)).rows] == [[1], [0]]


@pytest.mark.parametrize(
    "form",
    [
        *("Answer: B) Paris", "Answer: (B) Paris", "Answer: B. Paris", "**Answer: B - Paris**", "Answer: B: Paris"),
        *("The answer is **B) Paris**, as 2 maps show.", "The correct option is (b) Paris.", "Answer: B (Paris)"),
        *("<answer>B) Paris</answer>", r"\boxed{\text{(B) Paris}}", '{"answer": "B. Paris"}', "A: B) Paris"),
    ],
)
def test_option_counts_by_its_letter_or_its_text(score, form):
    texts = [earlier + form for earlier in ("", "Perhaps \\boxed{C}, or 3.\n")]
    found = score("math", *((label, *texts) for label in ("B", "(B)", "B) Paris", "Paris", "C", "Rome", "C) Rome")))
    assert [row["scores"]["math"] for row in found.rows] == [[1, 1]] * 4 + [[0, 0]] * 3


def test_option_is_one_letter(score):
    right = ("B", r"\boxed{C}? The answer is B, because 3 is odd.", r"\boxed{C}? The answer is option B.")
    wrong = ("B", "Answer: B) Paris or C) Rome", r"\boxed{B - C}")
    found = score(
        "math", right, wrong, ("(a) 5", r"\boxed{(a) 6}", "Answer: (b) 5"), ("3", r"\boxed{(a) + 3}", r"\boxed{A - 3}")
    )
    assert [row["scores"]["math"] for row in found.rows] == [[1, 1], *[[0, 0]] * 3]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (r"\frac{1}{2^{60}}", r"\frac{1}{2^{61}}"),
        (r"\frac{1}{30!}", r"\frac{1}{31!}"),
        (r"\frac{x}{2^{60}}", r"\frac{x}{2^{61}}"),
        (r"1 + 2^{-70}", r"1 + 2^{-71}"),
        (r"3 \times 10^{-9}", r"5 \times 10^{-8}"),
        (r"1.6 \times 10^{-19}", "0"),
        ("0.0000002", "0.0000004"),
        ("1e-5", "2e-5"),
        (r"\text{x is even}", r"\text{y is even}"),
        ("x = 0.0000002", "x = 0.0000004"),
        ("x < 0.0000002", "x < 0.0000004"),
        ("(1, 0.0000002)", "(1, 0.0000004)"),
        ("k=3, 4, 5", "k=2, 3, 4"),
        ("k=3, 4, 5", "k=1, 2, 5"),
        (r"\pm 17", "17"),
        (r"5\sqrt(3)", "5"),
        (r"5 \nonsense 3", "3"),
        ("2x+5y-1=0", "7x-y+4=0"),
        ("x^2+y^2=1", "x^2+y^2=4"),
    ],
)
def test_math_tells_values_apart(score, one, other):
    rows = [(label, rf"So $\boxed{{{one}}}$.", rf"So $\boxed{{{other}}}$.") for label in (one, other)]
    assert [row["scores"]["math"] for row in score("math", *rows).rows] == [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    ("label", "response"),
    [
        (r"\frac{1}{3}", "0.333333"),
        (r"2 \times 10^{-7}", "0.0000002"),
        (r"\frac{1}{2^{60}}", r"4^{-30}"),
        (r"5\sqrt{3}", r"\boxed{5\sqrt(3)}"),
        (r"\pm 17", r"\boxed{17, -17}"),
        ("2, 3", r"$x = \boxed{3}$ or $x = \boxed{2}$"),
        ("k=2, 3, 4", r"\boxed{4, 3, 2}"),
        ("2x+5y-1=0", r"\boxed{4x+10y=2}"),
        ("y=2x+1", r"\boxed{2x-y+1=0}"),
        ("0", r"\boxed{\sin^2 x + \cos^2 x - 1}"),
        ("1+2i", r"\boxed{2i+1}"),
        (r"(-\infty, 3]", r"\boxed{\left(-\infty, \frac{6}{2}\right]}"),
        ("10", r"\boxed{10\%}"),
        ("18", "It is 18. The answer is correct."),
        ("yes", "As 7 is odd, the answer is yes."),
        ("2 + 2 is even.\n#### even", r"\boxed{even}"),
        ("3, 4", "The answer is 4 or 3."),
        ("B", "Perhaps 3. The answer is B."),
        ("0.00001", r"\boxed{1e-5}"),
        ("1e-5", r"\boxed{10^{-5}}"),
        ("0.00001", "It is 1e-5 in all, i.e. little."),
        (r"6.02 \times 10^{23}", '{"answer": 6.02e+23}'),
        (r"1.6 \times 10^{-19}", "Answer: 1.6e-19"),
        (r"6.02 \times 10^{23}", r"\boxed{60.2 \cdot 10^{22}}"),
        ("2e-2", r"\boxed{2(e - 1)}"),
        ("2e-1", r"\boxed{\frac{4e-2}{2}}"),
        ("18", "#### 1\nAdd them.\n#### 2\nSo we get 18."),
        ("1", "It is not 3.\n#### 1\nThat took 2 steps."),
    ],
)
def test_math_knows_another_spelling(score, label, response):
    assert score("math", (label, response)).scores["math"].value == 1


def test_math_keeps_words_that_change_the_answer(score):
    found = score("math", ("18", r"\boxed{\text{The total is not } 18}", r"\boxed{\text{It is at least } 18}"))
    assert found.scores["math"].value == 0
