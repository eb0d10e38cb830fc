"""The primitives. Each rule chooses its result's partition, and emits one device's work.

No rule depends on timing or on the process, as all processes of a job must make the same launches.
"""
