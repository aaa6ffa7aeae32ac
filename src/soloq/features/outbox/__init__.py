"""The transactional outbox: tasks wait in a table of the user's database until Redis has them.

A row goes through four steps. Any process may repeat any of them, so senders need no locks.

1. Send: one script stores the task and a marker for the row, unless the marker exists.
2. Mark the row as sent, so that nobody reads it for sending again. Before step 3, that must be durable.
3. Give the marker an expiry, longer than a sender may hold a row that it read before step 2.
4. Delete the row. Until now it was the reminder to do step 3.
"""
