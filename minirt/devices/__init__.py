"""Devices and what lives on them: memory, buffers, queues, futures and placement."""
