import pytest


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Saves a file in the working directory: text, bytes, a workbook's rows or an Arrow table."""
    monkeypatch.chdir(tmp_path)

    def write(name, content, styles=()):
        if isinstance(content, str | bytes):
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        elif name.endswith(".xlsx"):
            import openpyxl

            book = openpyxl.Workbook()
            for row in content:
                book.active.append(row)
            for place, form in dict(styles).items():
                book.active[place].number_format = form
            book.save(name)
        else:
            import pyarrow.parquet

            pyarrow.parquet.write_table(content, name)
        return name

    return write
