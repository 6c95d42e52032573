"""The backend for CPUs schedules a step, generates vector code and runs it on the threads of PyTorch."""
