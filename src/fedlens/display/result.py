"""What lets a result show itself in a notebook."""


class Result:
    """As the last line of a notebook's cell, it shows its main tables, as the report has them."""

    def _repr_html_(self) -> str:
        from fedlens.report.summaries import main_tables

        return "".join(table._repr_html_() for table in main_tables(self))
