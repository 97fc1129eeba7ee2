KERNEL = dict(launch=1800, cycle=0.57, byte=1 / 2850, access=1e-4, atomic=0.017)
XLA = {
    "0.11.2": dict(
        launch=1300,
        step=4800,
        byte=1 / 2850,
        entry=1 / 30000,
        function=1 / 2000,
        term=1 / 25000,
        matrix=1,
    )
}
