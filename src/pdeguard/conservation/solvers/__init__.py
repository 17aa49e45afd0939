"""How the laws are met.

`problem` brings a field and its laws to one layout. `conditioning` is Equation 5, for equations alone. Within
bounds, `newton` finds the multipliers, from a start by `splitting`, and `low_rank` adds a correlated prior.
All of them solve with S = G M Gᵀ + σ_G² through the protocol in `system`, which chooses among `dense`,
`sparse`, `spectral` and `iterative`. `shortcuts` spares the commonest calls all this, and `single_total` runs
the compiled kernel.
"""
