"""The matrix and rotation operators beside torch and other libraries."""
