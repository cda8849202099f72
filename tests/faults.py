"""Shows that the tests can fail: plants faults one at a time, each in a copy of the tree.

Run `python -m tests.faults [name ...]`. Most of them need jax 0.12.1, for the interpreter.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent


class Fault(NamedTuple):
    file: str  # Under `jaxmask/`.
    right: str  # Occurs there once.
    wrong: str
    test: str  # Under `tests/`: what is expected to notice.

    @property
    def needs_the_interpreter(self):
        return "[pallas" in self.test


_PLANS = "test_planner.py::test_random_expressions_are_planned_soundly[by_query]"
_GROUPS = (
    "test_attention_tilings.py::"
    "test_several_groups_of_heads_with_nan_in_padding_in_two_backward_kernels[pallas]"
)
_OFFSETS = "test_attention_offsets.py::test_a_large_offset_of_the_keys_costs_nothing"

FAULTS = {
    "chunk_edge_off_by_one": Fault(
        "_masks/positional.py",
        "size - 1 - into_chunk",
        "size - into_chunk",
        "test_attention_masks.py::test_short_rows[blockwise-chunked]",
    ),
    "tile_with_one_visible_key_skipped": Fault(
        "_planning/walk.py",
        "last // width + 1, 0)",
        "(last - 1) // width + 1, 0)",
        _PLANS,
    ),
    "span_tile_with_one_hidden_key_taken_as_full": Fault(
        "_planning/walk.py",
        "(last.min((2, 4)) + 1) // width",
        "(last.min((2, 4)) + 2) // width",
        _PLANS,
    ),
    "tile_with_absent_keys_taken_as_full": Fault(
        "_planning/bounds.py", "every & complete[..., columns]", "every", _PLANS
    ),
    "colliding_ids_taken_as_equal": Fault(
        "_planning/bounds.py",
        " & (column_ids[first] == row_ids)",
        "",
        "test_attention_masks.py::"
        "test_ids_that_no_key_has_see_nothing_though_some_share_a_hash[pallas]",
    ),
    "merged_runs_left_unchecked": Fault(
        "_planning/walk.py",
        "[..., :most] | ALL_CLAUSES",
        "[..., :most]",
        "test_planner.py::test_more_runs_than_a_walk_can_store",
    ),
    "blockwise_backward_without_dropout": Fault(
        "_backends/blockwise/algorithms.py",
        "_mix_transposed(local.drop(weights), d_out)",
        "_mix_transposed(weights, d_out)",
        "test_dropout.py::test_output_and_gradients[blockwise]",
    ),
    "blockwise_decoding_keeps_padding": Fault(
        "_backends/blockwise/algorithms.py",
        "lazy_columns(value, real)",
        "lazy_columns(value, None)",
        "test_attention_short_queries.py::test_ragged_lengths_with_nan_beyond_them[blockwise]",
    ),
    "ring_slot_off_by_one": Fault(
        "_cache.py",
        "new.positions % cache.capacity",
        "(new.positions + cache.ring) % cache.capacity",
        "test_cache_decoding.py::test_known_values[blockwise-ring]",
    ),
    "band_skips_a_corner": Fault(
        "_backends/hopper/query_stream.py",
        "ahead - ROWS < high",
        "ahead - ROWS + 1 < high",
        "test_attention_narrow.py::test_bands_that_end_at_or_just_past_a_tiles_corner[pallas-1-1]",
    ),
    "sums_partly_zeroed": Fault(
        "_backends/hopper/query_sums.py",
        "range(0, own.shape[0], len(zeros))",
        "range(0, len(zeros), len(zeros))",
        "test_attention_tilings.py::test_a_walk_of_more_steps_than_the_scouts_run_ahead[pallas]",
    ),
    "kernel_edge_off_by_one": Fault(
        "_backends/hopper/tile.py",
        "count_before(last + 1)",
        "count_before(last + 2)",
        "test_attention_padding.py::test_queries_that_see_only_padding[pallas]",
    ),
    "no_wait_for_the_keys": Fault(
        "_backends/hopper/forward.py",
        "keys.wait(step)",
        "keys.contents(step)",
        "test_attention_shapes.py::test_ragged_last_tile[pallas-129]",
    ),
    "no_wait_for_the_staging_buffer": Fault(
        "_backends/hopper/buffers.py",
        "        finish_sending()\n",
        "",
        "test_attention_shapes.py::test_ragged_last_tile[pallas-129]",
    ),
    "no_wait_for_padding_to_be_cleared": Fault(
        "_backends/hopper/padding.py",
        "*buffers))\n        meet(meeting)\n",
        "*buffers))\n",
        "test_attention_padding.py::test_nan_in_every_operand_of_padding_tokens[pallas-holes]",
    ),
    "forward_reads_the_wrong_key_head": Fault(
        "_backends/hopper/key_stream.py",
        "lax.div(item.head, jnp.int32(heads // keys.shape[2]))",
        "lax.rem(item.head, jnp.int32(keys.shape[2]))",
        _GROUPS,
    ),
    "backward_reads_the_wrong_query_head": Fault(
        "_backends/hopper/query_stream.py",
        "body(self.item.head * group + member, None,",
        "body(self.item.head + member, None,",
        _GROUPS,
    ),
    "kernel_backward_without_dropout": Fault(
        "_backends/hopper/tile_gradient.py",
        "if self.scorer.drops:",
        "if False:",
        "test_dropout.py::test_output_and_gradients[pallas]",
    ),
    "backward_keeps_padding_queries": Fault(
        "_backends/hopper/key_gradients.py",
        "        clear(q, d_out)\n",
        "",
        "test_attention_padding.py::test_nan_in_every_operand_of_padding_tokens[pallas-holes]",
    ),
    "second_backward_kernel_keeps_padding": Fault(
        "_backends/hopper/backward.py",
        "BackwardInputs(*cleared,",
        "BackwardInputs(*operands,",
        _GROUPS,
    ),
    "merge_does_not_fade_earlier_parts": Fault(
        "_backends/hopper/merge.py",
        "x * fade for x in",
        "x for x in",
        "test_attention_short_queries.py::test_ragged_lengths_with_nan_beyond_them[pallas]",
    ),
    "blockwise_leaves_the_drift_in": Fault(
        "_backends/blockwise/algorithms.py",
        "dq -= drift *",
        "dq -= 0 *",
        f"{_OFFSETS}[blockwise-one-pass]",
    ),
    "a_refined_output_has_no_tangent": Fault(
        "_backends/passes.py",
        "out += lax.stop_gradient(refined(self.out, self.correction.remainder) - out)",
        "out = refined(self.out, self.correction.remainder)",
        "test_attention_offsets.py::test_the_correction_keeps_the_jvp_of_a_gradient",
    ),
    "kernels_leave_the_drift_in": Fault(
        "_backends/hopper/anchors.py",
        "by_row(sums - true, dq) *",
        "0 *",
        f"{_OFFSETS}[pallas-one-pass]",
    ),
    "both_consumers_add_the_same_drift": Fault(
        "_backends/hopper/dq_product.py",
        " & (consumer < tiles)",
        "",
        f"{_OFFSETS}[pallas-one-pass]",
    ),
    "delta_from_the_rounded_output": Fault(
        "_backends/hopper/per_query.py",
        "refined(*parts)",
        "parts[0]",
        f"{_OFFSETS}[pallas-one-pass]",
    ),
    "a_peak_rises_with_its_neighbours": Fault(
        "_backends/hopper/softmax.py",
        "jnp.where(rises, greatest, self.peak)",
        "jnp.maximum(greatest, self.peak)",
        "test_exactness.py::test_keys_that_only_its_neighbours_see_change_no_bit_of_a_query[pallas-200-8.0]",
    ),
    "skipped_scores_left_unwritten": Fault(
        "_backends/hopper/scores.py",
        "            fill(written, column)\n",
        "",
        "test_masked_scores.py::test_masked_scores[pallas-array]",
    ),
}


def first_failure(faults, *, planted):
    """Runs the faults' tests in a copy of the tree. Gives None if they pass."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        for part in ("jaxmask", "tests"):
            shutil.copytree(ROOT / part, copy / part, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", copy)
        for fault in faults if planted else ():
            file = copy / "jaxmask" / fault.file
            file.write_text(file.read_text().replace(fault.right, fault.wrong))
        # A kernel that lacks a wait may hang outside Python, where no signal reaches it.
        flags = ["-xq", "-rf", "--slow", "--timeout=120", "--timeout-method=thread"]
        flags += ["--interpret"] * any(fault.needs_the_interpreter for fault in faults)
        tests = {f"tests/{fault.test}" for fault in faults}
        command = [sys.executable, "-m", "pytest", *flags, *sorted(tests)]
        run = subprocess.run(command, cwd=copy, capture_output=True, text=True)
    if failure := re.search(r"^FAILED (\S+)", run.stdout, re.MULTILINE):
        reason = re.search(r"^E +(\S.*)", run.stdout, re.MULTILINE)
        return f"{failure[1]} ({reason[1]:.100})" if reason else failure[1]
    if "+ Timeout +" in run.stdout:
        return "a hang"
    if run.returncode or "skipped" in run.stdout.splitlines()[-1]:
        sys.exit(f"The tests did not all run:\n{run.stdout}{run.stderr}")
    return None


def main():
    parser = argparse.ArgumentParser("python -m tests.faults", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default all: {', '.join(FAULTS)}")
    names = parser.parse_args().names or [*FAULTS]
    if unknown := [name for name in names if name not in FAULTS]:
        parser.error(f"no such fault: {', '.join(unknown)}")

    if failure := first_failure([FAULTS[name] for name in names], planted=False):
        sys.exit(f"Fails even without a fault: {failure}")
    unnoticed = 0
    for name in names:
        failure = first_failure([FAULTS[name]], planted=True)
        unnoticed += failure is None
        print(f"{name}: {f'caught by {failure}' if failure else 'UNNOTICED'}", flush=True)
    print(f"{len(names) - unnoticed} of {len(names)} faults caught")
    return 1 if unnoticed else 0


if __name__ == "__main__":
    sys.exit(main())
