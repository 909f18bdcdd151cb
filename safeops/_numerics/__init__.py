"""The maths that families of operators share."""
