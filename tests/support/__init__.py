"""What the tests share: tiny real models, pools of real ranks, and a plain reference."""
