"""`Classifier`: labels texts with a linear readout of the model's prediction at one mask.

`features` runs the model, `readout` learns from what it predicts, `estimator` joins the two in
scikit-learn's interface, and `saved` has the file format.
"""

from dllm_fast.extras import require

require("sklearn", "labels")
