"""Prints the tables of `safeops/_numerics/gamma.py` and `normal.py`, with their errors."""

import mpmath as mp

mp.mp.dps = 120


def stirling_remainder(x):
    return mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2


def digamma_remainder(x):
    return mp.log(x) - 1 / (2 * x) - mp.digamma(x)


def partial_fractions(function, count):
    """(w, t) for `sum(w / (1 + t * y**2))`, which meets `function(y)` at nodes from 0 to 1."""
    nodes = [mp.sin(mp.pi * (k + 0.5) / (4 * count)) ** 2 for k in range(2 * count)]
    values = [function(y) for y in nodes]
    rows = [
        [y ** (2 * k) for k in range(count)] + [-f * y ** (2 * k + 2) for k in range(count)]
        for y, f in zip(nodes, values, strict=True)
    ]
    solution = list(mp.lu_solve(mp.matrix(rows), values))
    above, below = solution[:count][::-1], [1, *solution[count:]][::-1]
    table = []
    for root in mp.polyroots(below, maxsteps=500, extraprec=400):
        residue = mp.polyval(above, root) / mp.polyval(below, root, derivative=True)[1]
        table.append((-residue / root, -1 / root))
    table.sort()
    points = mp.linspace(0.002, 1, 200)
    error = max(abs(sum(w / (1 + t * y * y) for w, t in table) - function(y)) for y in points)
    return [(float(w), float(t)) for w, t in table], float(error)


def scaled_mills(z):
    if z == 1:
        return mp.mpf(1)
    t = 4 * mp.mpf(1 + z) / (1 - z)
    return (1 + t) * mp.ncdf(-t) / mp.npdf(t)


def mills_slope(z):
    return (scaled_mills(z) - scaled_mills(-1)) / (z + 1)


def main():
    for count in (5, 9):
        print("lgamma", *partial_fractions(lambda y: stirling_remainder(1 / y) / y, count))
        print("digamma", *partial_fractions(lambda y: digamma_remainder(1 / y) / y**2, count))
    for count in (12, 26):
        coefficients = mp.chebyfit(mills_slope, [-1, 1], count)
        points = mp.linspace(-0.999, 0.999, 200)
        error = max(abs(mp.polyval(coefficients, z) - mills_slope(z)) for z in points)
        print("Mills", [float(c) for c in coefficients[::-1]], float(error))


if __name__ == "__main__":
    main()
