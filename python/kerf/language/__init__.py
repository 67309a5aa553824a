"""Language models of transformers as model IR, through their own modelling code."""
