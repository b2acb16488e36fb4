"""Any file of inputs and outputs, graded by exact match."""

from dllm_fast.tasks.base import Row, Task, column


class Custom(Task):
    def grade(self, text: str, row: Row) -> bool:
        return self.extract(text) == column(row, "output")

    def extract(self, text: str) -> str | None:
        return text.replace("\r\n", "\n").strip() or None


CUSTOM = Custom(
    name="custom", template="Q: {input}\nA: {output}", instruction="", stop=None, gen_length=32
)
