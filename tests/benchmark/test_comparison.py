import contextlib
import io
import json
import re
import stat
from pathlib import Path

import dspy
import numpy as np
import pytest
from dspy import lm15

from dspy_hbbops import HbBoPsOptimizer, InputError, ResumeError, ServiceError, compare
from dspy_hbbops.benchmark.comparison.optimizer_runners import OptimizerRunner
from dspy_hbbops.benchmark.comparison.peer_metering import PeerMeter, use_isolated_cache
from dspy_hbbops.benchmark.comparison.report import Comparison, ScoredRun
from dspy_hbbops.benchmark.comparison.run_store import OptimizerRun
from dspy_hbbops.core.outcome import Usage
from dspy_hbbops.runtime.failures import ServiceFailure
from dspy_hbbops.teleprompt.saving import load_program
from tests.support import scripted

TEST_SIZE = 20
TEST_START = 500
ALL_OPTIMIZERS = ["original", "HbBoPs", "MIPROv2", "GEPA", "GEPA-parallel", "LabeledFewShot", "NearestNeighbors"]


def get_output_fields(system):
    return re.findall(r"`(\w+)`", re.split("All interactions|Output format", system.partition("output fields")[2])[0])


def is_task_request(system):
    return get_output_fields(system or "") == ["answer"]


def generate_reply(system, turns):
    """Answer the task, and give the good instruction to the proposer of any optimizer."""
    if is_task_request(system):
        return scripted.generate_reply(system, turns)
    fields = dict.fromkeys(get_output_fields(system), scripted.GOOD_INSTRUCTION)
    return json.dumps(fields) if "JSON object" in turns[-1] else scripted.format_xml_reply(**fields)


def get_number(request):
    _, turns = request
    return int(re.search(r"\d+", turns[-1])[0])


def encode_parity(texts):
    return [[1.0, int(re.findall(r"\d+", f"0 {text}")[-1]) % 2] for text in texts]


def run_comparison(lm, train_size=40, **options):
    defaults = {"seeds": 1, "mlflow": False, "progress": False, "baselines": False, "max_metric_calls": 100}
    testset = scripted.create_rows(TEST_SIZE, TEST_START)
    options = {**defaults, "retrieval": False, "encoder": encode_parity, "num_threads": 2, **options}
    with dspy.context(lm=lm):
        return compare(
            scripted.create_program(), scripted.metric, scripted.create_rows(train_size), testset=testset, **options
        )


class EndToEndRun:
    """Every optimizer on one seed."""

    def __init__(self, directory):
        self.output_directory = directory / "comparison"
        self.lm = scripted.create_scripted_lm(generate_reply, cost=0.001, cache=True)
        self.options = {"gepa": True, "gepa_parallel": True, "baselines": None, "output": self.output_directory}
        self.plan = run_comparison(self.lm, plan=True, **self.options)
        self.previous_cache = dspy.cache
        with contextlib.redirect_stdout(io.StringIO()) as stdout:
            self.comparison = run_comparison(self.lm, progress=True, **self.options)
        self.final_cache = dspy.cache
        self.stdout = stdout.getvalue()
        self.requests = list(self.lm.engine.requests)
        self.table = self.comparison.table


@pytest.fixture(scope="module")
def end_to_end(tmp_path_factory):
    return EndToEndRun(tmp_path_factory.mktemp("end_to_end"))


@pytest.mark.slow
class TestEndToEnd:
    def test_compare_lists_peers_and_baselines(self, end_to_end):
        assert list(end_to_end.table.index) == ALL_OPTIMIZERS

    def test_compare_counts_calls_that_model_received(self, end_to_end):
        task_requests = [request for request in end_to_end.requests if is_task_request(request[0])]
        optimizer_requests = [request for request in task_requests if get_number(request) < TEST_START]
        table = end_to_end.table
        assert table["task_calls"].sum() == len(optimizer_requests)
        assert table["reflection_calls"].sum() == len(end_to_end.requests) - len(task_requests)
        assert (table.loc[["HbBoPs", "MIPROv2", "GEPA", "GEPA-parallel"], "reflection_calls"] > 0).all()
        assert list(table["cost"]) == pytest.approx(list(table["lm_calls"] / 1000))

    def test_compare_tests_equal_programs_once(self, end_to_end):
        test_requests = [
            request
            for request in end_to_end.requests
            if is_task_request(request[0]) and get_number(request) >= TEST_START
        ]
        assert len(test_requests) == len(set(test_requests))

    def test_compare_reports_input_tokens_of_returned_program(self, end_to_end):
        lm = scripted.create_scripted_lm()
        with dspy.context(lm=lm):
            end_to_end.comparison.programs["LabeledFewShot"][0](number=str(TEST_START))
        expected = lm.history[-1]["usage"]["prompt_tokens"]
        assert end_to_end.table.loc["LabeledFewShot", "input_tokens_per_call"] == expected

    @pytest.mark.parametrize("name", ALL_OPTIMIZERS)
    def test_compare_saves_program_that_has_reported_score(self, end_to_end, name):
        path = end_to_end.output_directory / f"programs/{name}-seed-0.json"
        program = scripted.create_program()
        if name == "NearestNeighbors":
            program = load_program(path, program, encoder=encode_parity)
        else:
            program.load(path)
        examples = scripted.create_examples(TEST_SIZE, TEST_START)
        with dspy.context(lm=scripted.create_scripted_lm()):
            scores = [scripted.metric(example, program(**example.inputs())) for example in examples]
        assert np.mean(scores) == end_to_end.table.loc[name, "test_score"]

    @pytest.mark.parametrize("name", ["MIPROv2", "GEPA", "GEPA-parallel"])
    def test_compare_returns_optimized_program_of_peer(self, end_to_end, name):
        assert end_to_end.comparison.programs[name][0].signature.instructions == scripted.GOOD_INSTRUCTION

    def test_compare_retrieves_neighbors_for_each_input(self, end_to_end):
        lm = scripted.create_scripted_lm()
        with dspy.context(lm=lm):
            end_to_end.comparison.programs["NearestNeighbors"][0](number="501")
        [(_, turns)] = lm.engine.requests
        assert re.findall(r"<answer>\s*(odd|even)", "".join(turns)) == ["odd"] * 4

    def test_compare_prints_plan_first(self, end_to_end):
        assert end_to_end.stdout.startswith(str(end_to_end.plan))

    @pytest.mark.parametrize("name", ["HbBoPs", "MIPROv2", "GEPA"])
    def test_plan_estimates_metric_calls(self, end_to_end, name):
        ratio = end_to_end.plan.table.loc[name, "metric_calls"] / end_to_end.table.loc[name, "metric_calls"]
        assert 0.8 < ratio < 1.6

    def test_compare_resumes_without_calls(self, end_to_end):
        lm = scripted.create_scripted_lm(generate_reply, cost=0.001, cache=True)
        (end_to_end.output_directory / "programs/GEPA-seed-0.json").unlink()
        assert run_comparison(lm, plan=True, **end_to_end.options).estimated_tokens == 0
        assert run_comparison(lm, **end_to_end.options).table.equals(end_to_end.table)
        assert lm.engine.requests == []
        assert (end_to_end.output_directory / "programs/GEPA-seed-0.json").is_file()

    def test_compare_refuses_output_of_other_budget(self, end_to_end):
        with pytest.raises(ResumeError, match="max_metric_calls"):
            run_comparison(end_to_end.lm, max_metric_calls=120, **end_to_end.options)

    def test_compare_creates_private_directory(self, end_to_end):
        assert stat.S_IMODE(end_to_end.output_directory.stat().st_mode) == 0o700

    def test_compare_restores_dspy_cache(self, end_to_end):
        assert end_to_end.final_cache is end_to_end.previous_cache

    def test_compare_logs_programs_and_summary_to_mlflow(self, end_to_end, client):
        comparison = run_comparison(end_to_end.lm, mlflow=True, **end_to_end.options)
        parent = client.get_run(comparison.mlflow_run_id)
        assert parent.data.metrics["HbBoPs/test_score"] == end_to_end.table.loc["HbBoPs", "test_score"]
        artifacts = {
            run.info.run_name: {item.path for item in client.list_artifacts(run.info.run_id)}
            for run in client.search_runs([parent.info.experiment_id])
        }
        assert "program.json" in artifacts["Predict MIPROv2 seed=0"]
        assert {"program.json", "report.html"} <= artifacts["Predict HbBoPs seed=0"]


@pytest.mark.slow
def test_compare_gives_every_optimizer_same_examples(monkeypatch):
    """The budget would let HbBoPs use 150 validation examples, MIPROv2 would sample 100, and GEPA take all."""
    received = {}

    def record_datasets(optimizer, student, *, trainset, valset, **_):
        received[type(optimizer).__name__] = (trainset, valset)
        raise NotImplementedError

    run_optimizer = OptimizerRunner.run_optimizer

    def run_until_compile(runner, name, max_calls):
        with contextlib.suppress(NotImplementedError):
            run_optimizer(runner, name, max_calls)
        return OptimizerRun(scripted.create_program())

    monkeypatch.setattr(OptimizerRunner, "run_optimizer", run_until_compile)
    for optimizer_class in (HbBoPsOptimizer, dspy.MIPROv2, dspy.GEPA):
        monkeypatch.setattr(optimizer_class, "compile", record_datasets)
    run_comparison(scripted.create_scripted_lm(), train_size=450, max_metric_calls=600, gepa=True)
    assert received["HbBoPsOptimizer"] == received["MIPROv2"] == received["GEPA"]
    assert len(received["GEPA"][1]) == 100


@pytest.mark.slow
def test_fixed_pool_gives_hbbops_calls_that_mipro_paid():
    lm = scripted.create_scripted_lm(cache=True)
    comparison = run_comparison(lm, fixed_pool=True, seeds=2, instructions=[scripted.GOOD_INSTRUCTION, "Guess."])
    by_seed = comparison.by_seed.set_index(["optimizer", "seed"])
    ours = by_seed.loc["HbBoPs"]
    mipro = by_seed.loc["MIPROv2"]
    assert list(mipro["metric_calls"]) == list(mipro["lm_calls"])
    assert (ours["metric_calls"] <= mipro["metric_calls"]).all()
    assert (mipro["metric_calls"] <= 100).all()
    assert (ours["reflection_calls"] == 0).all()
    assert ours["cost"].isna().all()
    assert list(comparison.programs["MIPROv2"]) == [0, 1]


@pytest.mark.slow
def test_compare_discards_peer_run_after_outage():
    def fail_during_mipro(request_count):
        if request_count == 150:
            raise lm15.ServerError("down")

    with pytest.raises(ServiceError, match=r"(?s)Discarded the MIPROv2 run for seed=0.*output="):
        run_comparison(scripted.create_scripted_lm(generate_reply, fail_during_mipro), max_metric_calls=60)


@pytest.mark.slow
def test_compare_notes_unusable_encoder():
    comparison = run_comparison(
        scripted.create_scripted_lm(), fixed_pool=True, baselines=True, max_metric_calls=60, encoder=lambda texts: []
    )
    assert list(comparison.programs) == ["original", "HbBoPs", "MIPROv2", "LabeledFewShot"]
    assert "NearestNeighbors was left out" in str(comparison)


@pytest.mark.parametrize("options", [{"max_cost": 1}, {"required_text": "Be kind."}, {"seeds": 0}])
def test_compare_refuses_option_before_any_call(options):
    lm = scripted.create_scripted_lm()
    with pytest.raises(InputError, match=next(iter(options))):
        run_comparison(lm, **options)
    assert lm.engine.requests == []


def test_plan_prices_all_seeds_and_writes_nothing():
    lm = dspy.LM("openai/gpt-4o-mini")
    one_seed, three_seeds = (run_comparison(lm, plan=True, seeds=count, output="out") for count in (1, 3))
    assert three_seeds.table.loc["MIPROv2", "metric_calls"] == 3 * one_seed.table.loc["MIPROv2", "metric_calls"]
    assert three_seeds.table.loc["original", "test_calls"] == TEST_SIZE
    # The model costs $0.15 for a million input tokens and $0.60 for a million output tokens.
    assert 0.15e-6 < three_seeds.estimated_cost / three_seeds.estimated_tokens < 0.6e-6
    assert not Path("out").exists()


def test_peer_meter_counts_paid_reflection_calls_of_shared_model():
    lm = scripted.create_scripted_lm(generate_reply, cache=True)
    predictor = dspy.Predict("text -> summary")
    meter = PeerMeter()
    with use_isolated_cache(), meter.measure_calls(lm, frozenset()):
        reflection_lm = meter.mark_reflection_lm(lm).copy(temperature=1.0)
        for text in ("first", "first", "second"):
            predictor(text=text, lm=reflection_lm)
        predictor(text="task")
    assert meter.reflection_calls == 2
    assert meter.usage.lm_calls == 3


def run_peer_calls(generate_answer, numbers):
    """Call the program on `numbers` as a peer does, which catches every exception."""
    lm = scripted.create_scripted_lm(lambda system, turns: generate_answer(get_number((system, turns))), cache=True)
    program = scripted.create_program()
    with use_isolated_cache(), PeerMeter().measure_calls(lm, frozenset()):
        for number in numbers:
            with contextlib.suppress(Exception):
                program(number=str(number))
    return lm.engine.requests


def raise_server_error():
    raise lm15.ServerError("down")


@pytest.mark.parametrize("fail", [raise_server_error, str], ids=["error", "empty reply"])
class TestPeerFailures:
    def test_peer_meter_accepts_failure_of_one_example(self, fail):
        requests = run_peer_calls(lambda number: fail() if number == 2 else "<answer>odd</answer>", [1, 2, 3])
        assert [get_number(request) for request in requests].count(3) == 2

    def test_peer_meter_refuses_outage_that_has_ended(self, fail):
        requested_numbers = set()

        def generate_answer(number):
            requested_numbers.add(number)
            return fail() if requested_numbers == {1, 2} else "<answer>odd</answer>"

        with pytest.raises(ServiceFailure):
            run_peer_calls(generate_answer, [1, 2, 3])

    def test_peer_meter_refuses_outage_that_continues(self, fail):
        requested_numbers = set()

        def generate_answer(number):
            requested_numbers.add(number)
            return fail() if 2 in requested_numbers else "<answer>odd</answer>"

        with pytest.raises(ServiceFailure):
            run_peer_calls(generate_answer, [1, 2, 3])


def create_comparison(correct_counts, curves=None):
    """A comparison on 100 test examples, of which each optimizer gets the first `correct_counts[name]` right."""
    runs = [
        ScoredRun(
            optimizer=name,
            seed=0,
            run=OptimizerRun(None, curve=(curves or {}).get(name, ()), usage=Usage(10, 1_000, 100, 0.5)),
            program_path=Path(),
            scores=np.where(np.arange(100) < count, 1.0, np.nan),
            input_tokens_per_call=100,
        )
        for name, count in correct_counts.items()
    ]
    return Comparison(runs, {"fixed_pool": False}, Path(), notes=[])


@pytest.mark.parametrize(
    ("mipro_count", "expected"),
    [
        (50, "HbBoPs (0.700) won: it is better than every other, and leads MIPROv2 by +0.200 ("),
        (90, "MIPROv2 (0.900) won: it is better than every other, and leads HbBoPs by +0.200 ("),
        (69, "The data cannot tell whether HbBoPs (0.700) is better than MIPROv2 (0.690)."),
    ],
)
def test_verdict_names_winner_or_tie(mipro_count, expected):
    assert create_comparison({"original": 30, "HbBoPs": 70, "MIPROv2": mipro_count}).verdict.startswith(expected)


def test_verdict_lists_every_tied_optimizer():
    comparison = create_comparison({"original": 68, "HbBoPs": 70, "MIPROv2": 69, "GEPA": 67})
    assert comparison.verdict.endswith("than MIPROv2 (0.690), original (0.680) or GEPA (0.670).")


def test_difference_refuses_unknown_optimizer():
    with pytest.raises(InputError, match="original, HbBoPs"):
        create_comparison({"original": 30, "HbBoPs": 70}).difference("GEPA")


@pytest.mark.parametrize(("curve_names", "panel_count"), [(["MIPROv2"], 2), (["HbBoPs", "MIPROv2"], 3)])
def test_plot_shows_progress_only_with_comparable_curves(curve_names, panel_count):
    curves = dict.fromkeys(curve_names, ((100, 0.5),))
    figure = create_comparison({"original": 30, "HbBoPs": 70, "MIPROv2": 60}, curves).plot()
    assert len(figure.axes) == panel_count
    assert figure.axes[0].get_xlabel() == "Dollars to optimize"
