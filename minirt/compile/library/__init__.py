"""What the code generator borrows or emits unfused. `registry` is the way in."""
