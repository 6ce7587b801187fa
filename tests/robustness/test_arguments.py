"""Whatever is passed to a public function, the outcome is a result or a `TilegradError`."""

import inspect

import numpy as np
import pytest

import tilegrad as tg
from chips import chip

STEP = tg.load_workload({"model": "mlp", "config": {"features": 4, "hidden": [4], "classes": 2}})
BATCH = {"input": np.ones((1, 4), np.float32), "labels": [1]}
# No argument takes any of these.
WRONG = [float("nan"), 10**400, 1j, object(), [object()], np.ones((2, 2))]
ON_A_CHIP = {"step": STEP, "chip": chip()}
CALLS = {
    tg.load_workload: {"source": STEP},
    tg.load_accelerator: {},
    tg.with_changes: {"accelerator": chip(), "changes": {}},
    tg.analyze: ON_A_CHIP,
    tg.tile: ON_A_CHIP,
    tg.budget_curve: ON_A_CHIP,
    tg.largest_batch: {"workload": STEP, "accelerator": chip()},
    tg.sweep: {"workload": STEP, "accelerator": chip(), "grid": {"fusion": ["off"]}, "processes": 1},
    tg.pack: {"lower": [0], "upper": [1], "size": [1]},
    tg.run: {"graph": STEP, "inputs": BATCH},
    tg.Trainer: {"step": STEP},
    tg.precision_errors: {"step": STEP, "batch": BATCH},
    **{function: {} for function in (tg.audit, tg.scratch_table, tg.load_result, tg.budget_plot, tg.LossScale)},
}


@pytest.mark.parametrize("function", CALLS, ids=lambda function: function.__name__)
def test_an_argument_of_the_wrong_kind_is_refused(function):
    named = [each for each in inspect.signature(function).parameters.values() if each.kind is not each.VAR_KEYWORD]
    for parameter in named:
        for value in WRONG:
            with pytest.raises(tg.TilegradError):
                function(**CALLS[function] | {parameter.name: value})
                pytest.fail(f"{parameter.name}={value!r} was accepted")


def test_a_sweep_of_a_missing_file_is_an_error_and_not_a_table_of_errors(tmp_path):
    with pytest.raises(tg.TilegradError, match=r"absent\.onnx"):
        tg.sweep(tmp_path / "absent.onnx", chip(), {"dims.batch": [1, 2]}, processes=1, progress=False)
    assert tg.sweep(STEP, chip(), {"dims.batch": [0]}, processes=1, progress=False).error.notna().all()
