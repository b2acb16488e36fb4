"""The paper's analyses of stored runs, as tables and figures."""
