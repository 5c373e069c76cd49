"""Metrics, their intervals, pass@k and the vote, against values that are worked out another way."""

import itertools
import random
import signal
from statistics import fmean

import datasets
import numpy
import pytest
from scipy import stats

from swiftlite import InvalidRequestError, RequestConfig, evaluate
from swiftlite.evaluation import math_judge
from swiftlite.evaluation.intervals import interval_around, interval_of
from tests.support import models
from tests.support.files import SUMS, chat


def values(evaluation):
    return {name: score.value for name, score in evaluation.scores.items()}


@pytest.mark.parametrize(
    ("metric", "label", "response", "expected"),
    [
        ("acc", "Paris", "Paris", 1),
        ("acc", "Paris", " paris", 0),
        ("acc", "007", "7", 0),
        ("acc", 0, "0", 1),
        ("acc", ["NYC", "New York"], "New York", 1),
        ("exact_match", "New York", " new  york\n", 1),
        ("exact_match", "New York", "New York City", 0),
        ("math", "9 * 2 = $<<9*2=18>>18 and 3 left.\n#### 18", "She makes $18 a day.", 1),
        ("math", "9 * 2 = $<<9*2=18>>18 and 3 left.\n#### 18", "She makes $3.", 0),
        ("math", "#### 1,000", "So the answer is 1000.", 1),
        ("math", "#### -3", "The answer is 3", 0),
        ("math", 0.5, r"It is $\boxed{\frac{1}{2}}$, not 2.", 1),
        ("math", r"2\pi", r"$\boxed{2 \pi}$", 1),
        ("math", r"2\pi", "The answer is 2", 0),
        ("math", r"\dfrac{\sqrt{2}}{2}", r"\frac{1}{\sqrt{2}}", 1),
        ("math", r"\left( 3, \frac{\pi}{2} \right)", r"\boxed{(3,\pi/2)}", 1),
        ("math", r"\text{Evelyn}", r"\boxed{\text{Evelyn}}", 1),
        ("math", r"So $x = \boxed{4}$, as 2 + 2 shows.", "4.0", 1),
        ("math", "The answer is 5", "5", 1),
        ("math", "even", r"\boxed{even}", 1),
        ("math", "2xy", r"\boxed{2yx}", 1),
        ("math", "4mn", r"\boxed{4}", 0),
        ("math", r"2\pi rh", r"\boxed{2rh\pi}", 1),
        ("math", "xy - 1", "-1 + xy", 1),
        ("math", "3", r"\boxed{3 t}", 0),
        *[("math", "2", rf"\boxed{{2 {text}}}", 0) for text in ("axy", "abcd", r"\text{ millions}")],
        ("math", "2", "2 xy", 0),
        ("math", r"\pi r^2", r"\boxed{\pi r^2 h}", 0),
        ("math", "3", r"\boxed{3\mathrm{i}}", 0),
        ("math", "3", r"\boxed{3\text{ million}}", 0),
        ("math", "3, 4", r"\boxed{3\text{ cm}, 4\text{ cm}}", 1),
        ("math", r"\frac{\pi}{2}", r"\boxed{\frac{\pi}{2} \text{ radians}}", 1),
        ("math", "18", "She pays $5 for each one and $18 in all.", 1),
        ("math", "18", "With 2x = 36, she has 18 dollars.", 1),
        ("math", "2", "The answer is 2.\nThat took 3D geometry.", 1),
        ("math", "12", r"\boxed{12\textbf{ days}}", 1),
        ("math", "0.2", "20 percent", 1),
        ("math", "5!", "120", 1),
        ("math", "5 apples", "5", 1),
        ("math", "5", "\u7b54\u6848\u662f 5", 1),
        ("math", 0.00001, r"\boxed{0.00001}", 1),
        ("math", "yes", "yes", 1),
        ("math", "yes", "no", 0),
        *[("math", "18", response, 1) for response in ("**18**", "A: 18", "18!", "- 18", "It is 18")],
        *[("math", "18", text, 1) for text in ("The answer is 18 eggs.", r"\boxed{18 left}", "It is 18 a day.")],
        *[("math", "5", f"There are 5 {text}.", 1) for text in ("T-shirts", "log cabins", "m", "dozen eggs", "p.m")],
        ("math", "48", "So there are 16 x 3 = 48 bags.", 1),
        ("math", "60", "It goes 60km/h.", 1),
        ("math", "2 sin x", "2 cos x", 0),
        ("math", r"3\sqrt{2}", "The answer is 3\u221a2.", 1),
        ("math", r"3\theta", "The answer is 3\u03b8.", 1),
        ("math", r"2\pi", r"The answer is 2\pi.", 1),
        ("math", r"4:30 \text{ p.m.}", r"\boxed{4:30 \text{ a.m.}}", 0),
        ("math", r"4:30 \text{ p.m.}", r"From 9 a.m. to \boxed{4:30 \text{ PM}}", 1),
        ("math", "12", r"\boxed{12 \text{ kg}\cdot\text{m}}", 1),
        ("math", "5", "2 3", 0),
        ("math", "5", "I do not know.", 0),
        ("math", "5", "", 0),
    ],
)
def test_one_answer(score, metric, label, response, expected):
    assert values(score(metric, (label, response))) == {metric: expected}


@pytest.mark.parametrize(
    "written",
    [
        *(r"3\text{ cm}", r"3\,\mathrm{m}^2", r"3 \mbox{ square feet}", r"3\text{ m}/\text{s}", r"3\ \text{km/h}"),
        *("3 dollars", "3 cm", "3cm", "3 cm^2", "3 km/h", "3 m/s", "3rd", r"3^\circ", r"\$3", "3 square units"),
    ],
)
def test_math_drops_a_unit(score, written):
    rows = [("3", written), (written, "3"), ("3", rf"So $\boxed{{{written}}}$."), ("3", f"The answer is {written}.")]
    assert [row["scores"]["math"] for row in score("math", *rows, ("4", written)).rows] == [[1]] * 4 + [[0]]


@pytest.mark.parametrize("written", ["3t", "3m", "3h", "3ab", "3rs", "3st", "3s^2", "3t + 1", "1 + 3d"])
def test_math_keeps_a_variable(score, written):
    forms = [written, rf"\boxed{{{written}}}", f"So it is ${written}$.", f"The answer is {written}."]
    wrong = [*((label, form) for form in forms for label in "134"), (written, "3")]
    found = score("math", *((written, form) for form in forms), *wrong)
    assert [row["scores"]["math"] for row in found.rows] == [[1]] * len(forms) + [[0]] * len(wrong)


@pytest.mark.parametrize(
    "written",
    [
        *("3 sin x", "3 log x", "3 sec x", "3 theta", "3mg", "3 t", "3*t", "3/t", "3^t", "3(t+1)", r"3\pi"),
        *("3\u03b8", "3\u221a2", "3 squared", "3 thirds", "3 dozen", "3 millions"),
    ],
)
def test_math_takes_no_expression_for_its_first_number(score, written):
    forms = [written, rf"\boxed{{{written}}}", f"The answer is {written}", f"The answer is {written}."]
    found = score("math", *(("3", form) for form in forms), (written, "3"), (written, forms[1]))
    assert [row["scores"]["math"] for row in found.rows] == [[0]] * 5 + [[1]]


def test_math_stops_an_endless_answer_on_any_thread(score, threads, monkeypatch):
    assert values(score("math", ("2", "1 + 1"))) == {"math": 1}
    worker, handler = math_judge._worker()._process, signal.getsignal(signal.SIGALRM)
    monkeypatch.setattr(math_judge, "SECONDS", 0.5)
    monkeypatch.setattr(signal, "signal", None)
    endless = ("1", r"\boxed{9^{9^{9^{9^{9}}}}}")
    found = threads.submit(score, "math", endless, ("1", "1")).result()
    assert (values(found), found.timed_out) == ({"math": 0.5}, 1)
    assert (worker.returncode, signal.getsignal(signal.SIGALRM)) == (-signal.SIGPROF, handler)
    monkeypatch.undo()
    assert values(score("math", ("2", "1 + 1"))) == {"math": 1}


@pytest.mark.parametrize(
    ("label", "response"),
    [
        ("a b c d", "A b, d!"),
        ("\u6211\u7231\u5317\u4eac", "\u6211\u7231\u4eac"),
        ("\u0915\u093f\u0915 \u044f \u00e9 \u00fc", "\u0915\u093f\u0915 \u044f \u00fc"),
    ],
)
def test_rouge_in_any_script(score, label, response):
    expected = {"rouge-1": 6 / 7, "rouge-2": 2 / 5, "rouge-l": 6 / 7}
    assert values(score("rouge", (label, response))) == pytest.approx(expected)


@pytest.mark.parametrize("right", [0, 7, 20])
def test_interval_of_a_share_is_wilsons(score, right):
    found = score("acc", *[("a", "a")] * right, *[("a", "b")] * (20 - right)).scores["acc"]
    assert (found.low, found.high) == pytest.approx(tuple(stats.binomtest(right, 20).proportion_ci(method="wilson")))


def test_interval_of_other_scores(score):
    numbers = [random.Random(row).gauss(5, 2) for row in range(400)]
    found = score(lambda response, label: float(response), *[("a", str(number)) for number in numbers])
    [found], margin = found.scores.values(), 1.96 * stats.sem(numbers)
    assert (found.value - found.low, found.high - found.value) == pytest.approx((margin, margin), rel=0.1)


@pytest.mark.parametrize("rows", [3, 10, 50])
@pytest.mark.parametrize(
    ("outcomes", "chances"), [([0, 0.75], [0.96, 0.04]), ([0.25, 0.9, 1], [0.05, 0.05, 0.9]), ([0.3, 0.6], [0.5, 0.5])]
)
def test_interval_holds_the_true_mean_when_few_rows_differ(rows, outcomes, chances):
    """Over every sample that is at all likely."""
    truth, missed = numpy.dot(outcomes, chances), 0
    for counts in itertools.product(range(rows + 1), repeat=len(outcomes)):
        if sum(counts) == rows and (chance := stats.multinomial.pmf(counts, rows, chances)) > 1e-4:
            low, high = interval_of(numpy.repeat(outcomes, counts).tolist())
            missed += chance * (not low <= truth <= high)
    assert missed < 0.05


def test_interval_is_unknown_where_the_rows_do_not_tell():
    assert numpy.isnan([interval_of([7.0] * 5), interval_of([0.5]), interval_around(7, 0.0, 5)]).all()


@pytest.mark.parametrize("right", [0, 7, 20])
def test_interval_of_a_tasks_share_is_wilsons(right):
    found = interval_around(right / 20, stats.sem([1] * right + [0] * (20 - right)), 20)
    assert found == pytest.approx(tuple(stats.binomtest(right, 20).proportion_ci(method="wilson")))


def record(question, label, response, **columns):
    return {"response": response, "labels": label, "messages": chat(question, response), **columns}


def test_records_of_one_row_count_once(score):
    rows = [record("1", "a", "a"), record("2", "a", "b"), record("2", "a", "b", id=1)]
    assert score("acc", *rows * 9).scores == score("acc", *rows).scores
    assert score("acc", *({"response": "a", "labels": "a", "messages": chat(text)} for text in "12")).total == 2
    failed = {"response": None, "labels": "a", "messages": chat("1"), "error": "out of memory"}
    found = score("acc", *rows, record("1", "a", "b"), failed, record("1", "a", "a", dataset="again"))
    assert (values(found), found.total, found.failed) == ({"acc": 0.5 / 3}, 3, 1)


@pytest.mark.parametrize("image", [{"bytes": "<<<bytes>>>", "path": None}, "<PIL.Image.Image size=8x8>"])
def test_records_whose_images_were_left_out_are_different_rows(score, image):
    found = score("acc", *[record("1", "a", "a", images=[image])] * 9, record("1", "b", "a", images=[image]))
    assert (values(found), found.total) == ({"acc": 0.9}, 10)


def test_reference_among_a_records_columns(score):
    worked = record("1", None, "a", answer="a", solution="Think of a.")
    assert values(score("acc", worked, record("2", "a", "b"))) == {"acc": 0.5}
    with pytest.raises(InvalidRequestError, match="row 1: the reference answer may be answer or output"):
        score("acc", worked, record("2", None, "a", answer="a", output="b"))


def test_held_out_rows_each_once_and_none_dropped(load, tmp_path):
    engine, config = load(models.tiny()), RequestConfig(max_tokens=1)
    worked = [row | {"solution": "Add them up."} for row in SUMS[:2] * 2]
    splits = {"train": datasets.Dataset.from_list(SUMS), "validation": datasets.Dataset.from_list(worked)}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    found = evaluate(engine, f"{tmp_path}#40", "acc", config)
    assert (found.total, [row["labels"] for row in found.rows]) == (4, ["0", "2"] * 2)
    with pytest.raises(InvalidRequestError, match="row 1: the reference answer may be answer or text"):
        evaluate(engine, [SUMS[0], SUMS[1] | {"text": "Two."}], "acc", config)
    with pytest.raises(InvalidRequestError, match="greedy samples are all equal"):
        evaluate(engine, SUMS, "acc", RequestConfig(n=2, temperature=0))


def test_pass_at_k_is_the_mean_over_all_draws(score):
    rows = ["abbbb", "bbbbb", "aabab"]
    found = values(score("acc", *[("a", *row) for row in rows]))
    for name, k in {"acc": 1, "acc pass@2": 2, "acc pass@4": 4, "acc pass@5": 5}.items():
        assert found.pop(name) == pytest.approx(
            fmean("a" in draw for row in rows for draw in itertools.combinations(row, k))
        )
    assert found == {"acc maj@5": pytest.approx(1 / 3)}


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        (["It is 0.5", r"$\frac12$", "3", "4"], 1),
        (["It is 0.5", "3", "It is 3.", "4"], 0),
        (["0.5", "3", "Who knows?", "Who knows?"], 0.5),
        (["Who knows?"] * 4, 0),
    ],
)
def test_vote_is_among_equal_answers(score, answers, expected):
    assert values(score("math", ("1/2", *answers)))["math maj@4"] == expected


def test_every_row_is_accounted_for(score):
    failed, cut = {"response": None, "error": "line 2"}, {"response": "a", "labels": "a", "finish_reason": "length"}
    found = score("acc", ("a", "a"), failed, cut, (None, "a"))
    assert (values(found), found.total, found.failed, found.truncated, found.unlabelled) == ({"acc": 2 / 3}, 4, 1, 1, 1)
    assert [row["scores"] for row in found.rows] == [{"acc": [1]}, {}, {"acc": [1]}, {}]


def test_failed_row_that_is_known_to_have_no_reference_is_left_out(score):
    found = score("acc", ("a", "a"), {"response": None, "error": "too long", "messages": chat("Q")})
    assert (values(found), found.failed) == ({"acc": 1}, 1)


def test_function_with_the_row_needs_no_label(score):
    def lengths(response, label, row):
        return {"fits": len(response) <= row["limit"], "length": len(response)}

    assert values(score(lengths, {"response": "abc", "limit": 3})) == {"fits": 1, "length": 3}


@pytest.mark.parametrize(
    ("metrics", "cause"),
    [
        ([], "one or more"),
        (["acc", "acc"], "different names"),
        ("absent.py:f", "cannot load absent.py"),
        ("json:absent", "no function 'absent'"),
        (lambda response: 1, r"must take \(response, label\)"),
        (lambda response, label: 1 / 0, "row 0: the metric <lambda> raised ZeroDivisionError"),
        (lambda response, label: numpy.array([1, 0]), "a finite number"),
        (lambda response, label: None, "a finite number"),
        (lambda response, label: float("nan"), "a finite number"),
        (lambda response, label: {response: 1}, "the same names"),
        (lambda response, label: {"failed": 1}, "'failed' is taken"),
    ],
)
def test_bad_metrics(score, metrics, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        score(metrics, ("a", "a"), ("a", "b"))


def test_engine_on_rows_and_after_an_update(load, threads):
    def says(digit):
        return models.scripted([*models.encode(f"\n{digit}"), models.EOS])

    engine = load(says(4))
    found = threads.submit(evaluate, engine, SUMS, ["math", "acc"]).result()
    assert values(found) == {"math": 1 / 6, "acc": 1 / 6}
    assert [(row["id"], row["response"]) for row in found.rows if row["scores"]["math"] == [1]] == [(2, "4")]
    engine.update_weights(says(5))
    found = evaluate(engine, SUMS, "acc", RequestConfig(n=2, temperature=0.5), columns={"id": "response"})
    assert values(found) == {"acc": 1 / 6, "acc pass@2": 1 / 6, "acc maj@2": 1 / 6}


def test_object_as_a_reference_is_only_for_a_function(score, load):
    with pytest.raises(InvalidRequestError, match="row 0: the reference answer is an object"):
        score("acc", ({"value": "7"}, "7"))
    assert values(score(lambda response, label: response == label["value"], ({"value": "7"}, "7"))) == {"<lambda>": 1}
    engine, rows = load(models.tiny()), [{"title": "Q", "answer": {"value": "7"}}]
    with pytest.raises(InvalidRequestError, match="the dataset, row 0: the reference answer is an object"):
        evaluate(engine, rows, "acc", prompt_template="{title}?")
    options = {"prompt_template": "{title}?", "columns": {"answer.value": "response"}}
    [record] = evaluate(engine, rows, "acc", RequestConfig(max_tokens=1), **options).rows
    assert (record["messages"][:-1], record["labels"]) == (chat("Q?"), "7")
