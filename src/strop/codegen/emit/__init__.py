"""A schedule as LLVM IR, and object code as executables and libraries."""
