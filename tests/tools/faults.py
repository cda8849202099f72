"""Shows that the tests can fail: plants faults one at a time, each in a copy of the tree.

Run `python -m tests.tools.faults [name ...]`. Most of them need jax 0.12.1, for the interpreter.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]


class Fault(NamedTuple):
    file: str  # Under `jaxmask/_src/`.
    right: str  # Occurs there once.
    wrong: str
    test: str  # Under `tests/`: what is expected to notice.

    @property
    def needs_the_interpreter(self):
        return "[pallas" in self.test


_PLANS = "planning/test_planner.py::test_random_expressions_are_planned_soundly[by_query]"
_GROUPS = (
    "backends/test_tilings.py::"
    "test_several_groups_of_heads_with_nan_in_padding_in_two_backward_kernels[pallas]"
)
_OFFSETS = "backends/test_offsets.py::test_a_large_offset_of_the_keys_costs_nothing"

FAULTS = {
    "a_remainder_is_never_negative": Fault(
        "planning/intervals.py",
        "jnp.where(x[0] < 0, -most, 0)",
        "0 * most",
        "planning/test_intervals.py::test_every_value_is_within_its_bounds[rem]",
    ),
    "tangents_not_centred": Fault(
        "backends/gpu/common/tile_tangent.py",
        "jnp.where(anchors < 0, 0, centre)",
        "jnp.where(anchors < 0, 0, 0 * centre)",
        "backends/test_tangents.py::test_padding_may_hold_nan_and_offsets_cancel[pallas]",
    ),
    "chunk_edge_off_by_one": Fault(
        "masks/positional.py",
        "size - 1 - into_chunk",
        "size - into_chunk",
        "backends/test_masks.py::test_short_rows[blockwise-chunked]",
    ),
    "tile_with_one_visible_key_skipped": Fault(
        "planning/planner.py",
        "last // width + 1, 0)",
        "(last - 1) // width + 1, 0)",
        _PLANS,
    ),
    "span_tile_with_one_hidden_key_taken_as_full": Fault(
        "planning/planner.py",
        "(last.min((2, 4)) + 1) // width",
        "(last.min((2, 4)) + 2) // width",
        _PLANS,
    ),
    "tile_with_absent_keys_taken_as_full": Fault(
        "planning/bounds.py", "every & complete[..., columns]", "every", _PLANS
    ),
    "colliding_ids_taken_as_equal": Fault(
        "planning/bounds.py",
        " & (column_ids[first] == row_ids)",
        "",
        "backends/test_masks.py::"
        "test_ids_that_no_key_has_see_nothing_though_some_share_a_hash[pallas]",
    ),
    "merged_runs_left_unchecked": Fault(
        "planning/planner.py",
        "entries | ALL_CLAUSES",
        "entries",
        "planning/test_planner.py::test_more_runs_than_a_block_list_can_store",
    ),
    "blockwise_backward_without_dropout": Fault(
        "backends/blockwise/algorithms.py",
        "_mix_transposed(local.drop(weights), d_out)",
        "_mix_transposed(weights, d_out)",
        "scores/test_dropout.py::test_output_and_gradients[blockwise]",
    ),
    "blockwise_decoding_keeps_padding": Fault(
        "backends/blockwise/algorithms.py",
        "if isinstance(v, Lazy):",
        "if False:",
        "backends/test_short_queries.py::test_ragged_lengths_with_nan_beyond_them[blockwise]",
    ),
    "ring_slot_off_by_one": Fault(
        "cache/fields.py",
        "(position - first) %",
        "(position - first + 1) %",
        "cache/test_decoding.py::test_known_values[blockwise-ring]",
    ),
    "a_block_listed_twice_counts_twice": Fault(
        "masks/blocks.py",
        "jnp.where(is_first, ordered, -1)",
        "ordered",
        "planning/test_planner.py::test_blocks_are_planned_exactly[ragged-by_query]",
    ),
    "a_shared_page_is_written_in_place": Fault(
        "cache/pages.py",
        "writers_so_far == users[begun]",
        "writers_so_far > 0",
        "cache/test_sequences_of_edits.py::test_every_row_is_its_list_of_tokens[int8_pages]",
    ),
    "a_rewound_ring_shows_what_was_rewound": Fault(
        "cache/editing.py",
        "jnp.where(after == before, cache.indices, LOST)",
        "cache.indices",
        "cache/test_sequences_of_edits.py::test_every_row_is_its_list_of_tokens[ring_with_first]",
    ),
    "the_kernels_max_is_only_near": Fault(
        "backends/gpu/common/scorer.py",
        "0 if scoring.wants_max else SLACK",
        "SLACK",
        "api/test_merge.py::test_the_max_is_of_the_visible_scores[pallas-plain-310]",
    ),
    "a_sum_of_indices_is_taken_for_a_distance": Fault(
        "tracing/distances.py",
        "return first + second",
        "return first - second",
        "scores/test_untabling.py::test_other_pairs_are_not_taken_for_a_distance",
    ),
    "a_tables_gradient_is_one_distance_off": Fault(
        "backends/gpu/common/tables.py",
        "self._keys + 1 - self.kv_len",
        "self._keys - self.kv_len",
        "backends/test_tables.py::test_a_table_of_distances[pallas-70-135-64]",
    ),
    "band_skips_a_corner": Fault(
        "backends/gpu/common/tile.py",
        "ahead - ROWS < high",
        "ahead - ROWS + 1 < high",
        "backends/test_banded.py::test_bands_that_end_at_or_just_past_a_tiles_corner[pallas-1-1]",
    ),
    "sums_partly_zeroed": Fault(
        "backends/gpu/sm90/dq_zeroing.py",
        "range(0, dim, _ZEROS)",
        "range(0, _ZEROS, _ZEROS)",
        "backends/test_tilings.py::test_a_block_list_longer_than_the_zeroing_warps_run_ahead[pallas]",
    ),
    "kernel_edge_off_by_one": Fault(
        "backends/gpu/common/tile_mask.py",
        "count_before(last + 1)",
        "count_before(last + 2)",
        "backends/test_padding.py::test_queries_that_see_only_padding[pallas]",
    ),
    "no_wait_for_the_keys": Fault(
        "backends/gpu/sm90/forward.py",
        "keys.wait(step)",
        "keys.contents(step)",
        "backends/test_shapes.py::test_ragged_last_tile[pallas-129]",
    ),
    "no_wait_for_the_staging_buffer": Fault(
        "backends/gpu/sm90/pipeline.py",
        "        finish_sending()\n",
        "",
        "backends/test_shapes.py::test_lengths_that_end_with_a_group_of_eight[pallas-136-200-64-64]",
    ),
    "no_wait_for_padding_to_be_cleared": Fault(
        "backends/gpu/sm90/warpgroups.py",
        "*parts))\n            meet(meeting)\n",
        "*parts))\n",
        "backends/test_padding.py::test_nan_in_every_operand_of_padding_tokens[pallas-holes]",
    ),
    "forward_reads_the_wrong_key_head": Fault(
        "backends/gpu/sm90/key_stream.py",
        "lax.div(head, jnp.int32(heads // self.k.shape[2]))",
        "lax.rem(head, jnp.int32(self.k.shape[2]))",
        _GROUPS,
    ),
    "backward_reads_the_wrong_query_head": Fault(
        "backends/gpu/sm90/query_stream.py",
        "body(self.item.head * group + member, None,",
        "body(self.item.head + member, None,",
        _GROUPS,
    ),
    "kernel_backward_without_dropout": Fault(
        "backends/gpu/common/tile_gradient.py",
        "slopes[0] > 0, centred",
        "slopes[0] != 0, centred",
        "scores/test_dropout.py::test_output_and_gradients[pallas]",
    ),
    "backward_keeps_padding_queries": Fault(
        "backends/gpu/sm90/backward_dkv.py",
        "        clear(q, d_out, are_in_use=True)\n",
        "",
        "backends/test_padding.py::test_nan_in_every_operand_of_padding_tokens[pallas-holes]",
    ),
    "second_backward_kernel_keeps_padding": Fault(
        "backends/gpu/sm90/backward_dq.py",
        "clears = not is_wide(max(widths))",
        "clears = False",
        _GROUPS,
    ),
    "bias_sums_forget_earlier_sequences": Fault(
        "backends/gpu/sm90/bias_sums.py",
        "mailboxes.collect(own) + gradient",
        "gradient",
        "backends/test_shared_bias.py::test_a_block_takes_several_sequences_and_keeps_some_tiles[pallas]",
    ),
    "combine_does_not_rescale_earlier_splits": Fault(
        "backends/gpu/common/combine.py",
        "x * rescale for x in",
        "x for x in",
        "backends/test_short_queries.py::test_ragged_lengths_with_nan_beyond_them[pallas]",
    ),
    "blockwise_leaves_the_drift_in": Fault(
        "backends/protocol.py",
        "dq - drift[..., None] *",
        "dq - 0 *",
        f"{_OFFSETS}[blockwise-one-pass]",
    ),
    "a_second_derivative_lacks_the_coefficients_part": Fault(
        "core/derivatives.py",
        "if any(d is not None for d in along):",
        "if False:",
        "backends/test_derivative_modes.py::test_every_mode_gives_the_references_values[blockwise-grad_of_jvp]",
    ),
    "a_sum_that_a_sink_has_rounded_away_is_trusted": Fault(
        "backends/autodiff.py",
        "weights > 0.5",
        "weights > 2",
        "backends/test_offsets.py::test_a_sink_may_take_any_share_of_the_weight[blockwise-True]",
    ),
    "kernels_leave_the_drift_in": Fault(
        "backends/gpu/common/anchors.py",
        "by_row(sums - true, dq) *",
        "0 *",
        f"{_OFFSETS}[pallas-one-pass]",
    ),
    "both_consumers_add_the_same_columns": Fault(
        "backends/gpu/sm90/dq_mma.py",
        " & (consumer + tiles > 1)",
        "",
        f"{_OFFSETS}[pallas-one-pass]",
    ),
    "a_capped_row_is_taken_to_sum_to_zero": Fault(
        "backends/gpu/sm90/dq_mma.py",
        "else -unrounded",
        "else 0 * unrounded",
        "backends/test_offsets.py::test_a_cap_however_the_consumers_share_a_tile_of_dq[pallas-64-64]",
    ),
    "delta_from_the_rounded_output": Fault(
        "backends/gpu/common/query_stats.py",
        "refined(*parts, factor=d.astype(jnp.float32))",
        "parts[0] * d.astype(jnp.float32)",
        f"{_OFFSETS}[pallas-one-pass]",
    ),
    "a_row_max_rises_with_its_neighbours": Fault(
        "backends/gpu/common/softmax.py",
        "jnp.where(rises, greatest, self.row_max)",
        "jnp.maximum(greatest, self.row_max)",
        "backends/test_exactness.py::test_keys_that_only_its_neighbours_see_change_no_bit_of_a_query[pallas-200-8.0]",
    ),
    "skipped_scores_left_unwritten": Fault(
        "backends/gpu/sm90/scores.py",
        "        fill(written, column)\n",
        "",
        "api/test_masked_scores.py::test_masked_scores[pallas-array]",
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
            file = copy / "jaxmask/_src" / fault.file
            file.write_text(file.read_text().replace(fault.right, fault.wrong))
        # A kernel that lacks a wait may hang outside Python, where no signal reaches it.
        flags = ["-xq", "-rf", "--slow", "--timeout=120", "--timeout-method=thread"]
        flags += ["--hypothesis-profile=unshrunk"]  # Shrinking would pass for a hang.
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
    parser = argparse.ArgumentParser("python -m tests.tools.faults", description=__doc__)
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
