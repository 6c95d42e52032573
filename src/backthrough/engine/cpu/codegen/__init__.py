"""Code generation turns a schedule into the intermediate code of LLVM."""
