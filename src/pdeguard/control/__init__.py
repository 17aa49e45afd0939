"""Safe planning from logs. Nothing here can reach a simulator.

What is asked:  task, criteria, actuators, balance.
The data:       batches, logs, cases; compressed by codec and coding.
The plant:      dynamics (stepper or recurrent), fitted by identify; surrogate and forecast put it to use.
Its bounds:     margin, frontier and support; account reports on them.
Proposals:      diffusion, sampling, splicing and habits.
The search:     judge, refine, lbfgs and switching; verdict accepts or refuses.
The whole:      train makes a model; planner and closed_loop use it, under settings.
Certificates:   tickets, audit and certificate.
"""
