"""Start-up, agreement between ranks, and the watchdog, all over MPI."""
