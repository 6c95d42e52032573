"""The jobs that `backthrough demo` runs. CREDIT.md says where the solar data comes from."""
