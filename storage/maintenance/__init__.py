"""Backup, restore, verification, retention and erasure.

These tasks take a Database and manage their own transactions. Backup, restore and erasure reflect the tables from the
database, so a new table needs no change here.
"""
