"""Every sentence that a result says: headlines, findings, warnings and assumptions.

There is a module for each topic. Its functions take plain facts, such as numbers, names and table
rows, and return text, a `Note` or a `Finding`. They compute nothing, and nothing else words a
result, so the product's language can be read and changed here alone.
"""
