"""The figures of a report. Each function yields the charts that its runs have data for, if any."""

from dllm_fast.extras import require

require("matplotlib", "plot")
require("scipy", "plot")
