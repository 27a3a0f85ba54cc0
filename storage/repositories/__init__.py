"""Queries and state changes, as functions whose first parameter is a UnitOfWork.

The caller owns the transaction, so several calls can commit atomically:

    with store.begin_write() as unit:
        mark_failed(unit, photograph_id, error_message)

Functions that change data require `begin_write`. ORM rows are valid only inside the `with` block.
"""
