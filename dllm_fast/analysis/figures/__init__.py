"""The figures. Each function yields the charts that its runs allow, which may be none."""

from dllm_fast.extras import require

require("matplotlib", "plot")
require("scipy", "plot")
