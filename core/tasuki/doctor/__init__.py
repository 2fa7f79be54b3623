"""`tasuki doctor`: would `serve` work on this machine, with this model and these options?"""
