"""CSV and TSV, as spreadsheets and people save them."""
