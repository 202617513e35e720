"""Coefficients of Rodas5P (Steinebach 2023, BIT 63:27), a Rosenbrock method of order 5.

With W = I / (GAMMA h) - J, stage s solves

    W k[s] = f(t + NODES[s] h, y + A[s] . k) + C[s] . k / h + h D[s] df/dt

The new state is the last stage's argument plus its k, which is also the error estimate. `H` gives
the three coefficients of the interpolant.

The kernels use the same method in a basis where each stage reads only the one before. Let F be the
first right-hand side, M = (I - GAMMA h J)⁻¹, and r[s] what f's nonlinear terms add to their tangent
at stage s's argument, with h (D[s] - D[0]) df/dt. Then

    u[0] = M F,    u[1] = M (F + FEED[1] . r),    u[s] = M (u[s - 1] + FEED[s] . r)

A stage's argument is y + GAMMA h MOVE[s] . u. `NEW`, `ERROR` and `BEND` weigh u[1:] likewise for
the new state, its error and the interpolant. PBPK rates are mostly linear, so r is short, and only
the few states that it reads need an argument.
"""

import numpy as np

GAMMA = 0.21193756319429014
NODES = (0, 0.6358126895828704, 0.4095798393397535, 0.9769306725060716, 0.4288403609558664, 1, 1, 1)
D = (
    0.21193756319429014,
    -0.42387512638858027,
    -0.3384627126235924,
    1.8046452872882734,
    2.325825639765069,
    0,
    0,
    0,
)
#: Each of the last two arguments is the one before plus its k.
_SIXTH = (
    -7.502846399306121,
    2.561846144803919,
    -11.627539656261098,
    -0.18268767659942256,
    0.030198172008377946,
)
A = (
    (),
    (3.0,),
    (2.849394379747939, 0.45842242204463923),
    (-6.954028509809101, 2.489845061869568, -10.358996098473584),
    (2.8029986275628964, 0.5072464736228206, -0.3988312541770524, -0.04721187230404641),
    _SIXTH,
    (*_SIXTH, 1.0),
    (*_SIXTH, 1.0, 1.0),
)
C = (
    (),
    (-14.155112264123755,),
    (-17.97296035885952, -2.859693295451294),
    (147.12150275711716, -1.41221402718213, 71.68940251302358),
    (165.43517024871676, -0.4592823456491126, 42.90938336958603, -5.961986721573306),
    (
        24.854864614690072,
        -3.0009227002832186,
        47.4931110020768,
        5.5814197821558125,
        -0.6610691825249471,
    ),
    (
        30.91273214028599,
        -3.1208243349937974,
        77.79954646070892,
        34.28646028294783,
        -19.097331116725623,
        -28.087943162872662,
    ),
    (
        37.80277123390563,
        -3.2571969029072276,
        112.26918849496327,
        66.9347231244047,
        -40.06618937091002,
        -54.66780262877968,
        -9.48861652309627,
    ),
)
H = (
    (
        25.948786856663858,
        -2.5579724845846235,
        10.433815404888879,
        -2.3679251022685204,
        0.524948541321073,
        1.1241088310450404,
        0.4272876194431874,
        -0.17202221070155493,
    ),
    (
        -9.91568850695171,
        -0.9689944594115154,
        3.0438037242978453,
        -24.495224566215796,
        20.176138334709044,
        15.98066361424651,
        -6.789040303419874,
        -6.710236069923372,
    ),
    (
        11.419903575922262,
        2.8879645146136994,
        72.92137995996029,
        80.12511834622643,
        -52.072871366152654,
        -59.78993625266729,
        -0.15582684282751913,
        4.883087185713722,
    ),
)


def _square(rows: tuple[tuple[float, ...], ...]) -> np.ndarray:
    return np.array([[*row, *[0] * (len(rows) - len(row))] for row in rows])


def _change_basis() -> list[list[list[float]]]:
    # With z = k + A k, the stages read z = M (GAMMA h (F + r) + pull z).
    a, ones = _square(A), np.ones(len(A))
    to_k = np.linalg.inv(np.eye(len(A)) + a)
    pull = (a + GAMMA * _square(C)) @ to_k
    # The second stage ignores the first, so `pull` has a null vector that starts with 1.
    null = np.r_[1, np.linalg.solve(pull[2:, 1:-1], -pull[2:, 0])]
    null = np.r_[null, null[-1]]
    chain = [np.linalg.matrix_power(pull, power) @ ones for power in range(1, len(A) - 1)]
    to_z = np.tril(np.column_stack([null, ones - null, *chain]))
    k = to_k @ to_z
    results = np.array([to_z[-1], k[-1], *np.array(H) @ k])[:, 1:]
    # A constant rate makes all stages equal, and rounding in these sums would bias every step.
    results[:, 1] += np.eye(len(results))[0] / GAMMA - results.sum(axis=1)
    weights = np.linalg.inv(to_z), a @ k, results
    return [np.where(abs(x) < 1e-10, 0, x).tolist() for x in weights]


FEED, MOVE, (NEW, ERROR, *BEND) = _change_basis()
